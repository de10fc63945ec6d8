"""Carrying a run to another machine."""

from typing import Annotated

from typer import Argument, Option

from sandboxrun.cli.caller import this_process
from sandboxrun.cli.commands.common import Json, Repo, RunName, conclude, out, print_json
from sandboxrun.cli.report_file import ReportFile
from sandboxrun.cli.text import count, escape
from sandboxrun.pipeline.request import Request


def export(
    run: RunName,
    output: Annotated[str, Option("--output", "-o", metavar="FILE")],
    repo: Repo = None,
    as_json: Json = False,
) -> None:
    """Write a run's changes to a bundle, for `import` to judge elsewhere."""
    from sandboxrun.pipeline.hand_off import export as packing

    manifest = packing.export(this_process(repo), run, output)
    if as_json:
        print_json({"run": manifest.run, "bundle": output, "changes": len(manifest.items)})
    else:
        out().say(f"Wrote {count(len(manifest.items), 'change')} of run {manifest.run} to {escape(output)}.")


def import_(
    file: Annotated[str, Argument(metavar="FILE")],
    policy: Annotated[str | None, Option(metavar="FILE", help="Default: as for a run.")] = None,
    profile: Annotated[str | None, Option(metavar="NAME")] = None,
    user: Annotated[str | None, Option(metavar="ID", help="On whose behalf.")] = None,
    review: Annotated[bool, Option("--review", help="Hold the changes, even when they pass.")] = False,
    report: Annotated[str | None, Option(metavar="FILE", help="Write the JSON report.")] = None,
    repo: Repo = None,
    as_json: Json = False,
) -> int:
    """Judge a bundle afresh, and land it. Nothing in it is believed."""
    from sandboxrun.pipeline.run import run

    report_file = ReportFile(report) if report else None
    argv, caller = ("sandboxrun", "import", file), this_process(repo)
    result = run(
        Request(caller=caller, argv=argv, bundle=file, policy=policy, profile=profile, user=user, review=review)
    )
    if report_file:
        report_file.write(result)
    return conclude(result, as_json)
