"""The commands that list, land, delete, export and import runs."""

import time
from typing import Annotated

import msgspec

from sandboxrun.cli.arguments import Argument, Option
from sandboxrun.cli.caller import this_process
from sandboxrun.cli.commands.common import (
    DEFAULT_LIMIT,
    Json,
    Limit,
    PolicyName,
    Profile,
    Repo,
    RunName,
    RunOrLast,
    Words,
    conclude,
    out,
    parsed,
    print_json,
    print_result,
)
from sandboxrun.cli.output import ReportFile
from sandboxrun.cli.summary import only_options, summary
from sandboxrun.cli.text import Screen, count, escape, quote
from sandboxrun.pipeline import kept as keeping
from sandboxrun.pipeline.kept import collect_garbage, describe_runs, view_run
from sandboxrun.policy.values import parse_size, parse_time, show_size
from sandboxrun.store import retention
from sandboxrun.store.kept import register_secrets_of
lazy from sandboxrun.admission.admit import Request
lazy from sandboxrun.cli.diff import show_diff, show_stat, stats
lazy from sandboxrun.live.exec import exec_in
lazy from sandboxrun.pipeline import run as pipeline
lazy from sandboxrun.pipeline.apply import ApplyOptions, apply_run
lazy from sandboxrun.pipeline.undo import undo_run
lazy from sandboxrun.store.diff import file_diffs
lazy from sandboxrun.store.export import export_run


def runs(
    limit: Limit = None,
    everywhere: Annotated[bool, Option("--all", "list the runs of every repository")] = False,
    repo: Repo = None,
    as_json: Json = False,
) -> None:
    """List this repository's runs, the newest first."""
    limit = DEFAULT_LIMIT if limit is None and not as_json else limit
    listed, total = describe_runs(this_process(repo), everywhere=everywhere, limit=limit)
    if as_json:
        print_json(listed)
        Screen(2).say(*[f"sandboxrun: this lists {len(listed):,} of {total:,} runs"] * (total > len(listed)))
        return
    lines = [out().paint(f"{'RUN':<12}{'STARTED':<18}{'STATUS':<16}{'PATHS':>7}  COMMAND", "bold")]
    for run in listed:
        started = time.strftime("%Y-%m-%d %H:%M", time.localtime(run.started))
        command = f"[{run.repo}] " * everywhere + " ".join(map(quote, run.argv))[:60]
        lines.append(f"{run.run:<12}{started:<18}{run.status:<16}{run.changes:>7,}  {escape(command)}")
    if total > len(listed):
        lines.append(
            f"… and {count(total - len(listed), 'older run')}: sandboxrun runs --limit {total}{' --all' * everywhere}"
        )
    out().say(*lines if total else ["No runs here yet. Try: sandboxrun -- COMMAND"])


def show(run: RunOrLast = "last", repo: Repo = None, as_json: Json = False) -> None:
    """Show a run's report, with every change and finding."""
    with view_run(caller := this_process(repo), run) as kept:
        status, current = kept.status, kept.current_report
        if kept.landed or current.landed:  # unlike the report, the list of landed paths is stored unredacted
            register_secrets_of(caller, kept)
        report, landed = caller.redact((current, [c.path for c in current.landed] + [c.path for c in kept.landed]))
    if as_json:
        print_json(msgspec.to_builtins(report) | {"status": status})
        return
    is_partly = status == "partly applied"
    steps = [f"diff {report.run}", f"undo {report.run}"] if is_partly else []
    headline, *details = summary(out(), report, whole=True, steps=steps)
    since = [f"  since then: {status}"] if status != report.outcome else []
    if is_partly:
        headline = f"sandboxrun: partly applied (run {report.run}); it ended as {kept.report.outcome}"
        since = [f"  in the repository now: {escape(', '.join(landed))}"]
    out().say(headline, *since, f"  command: {escape(' '.join(map(quote, report.command.argv)))}", *details)


def diff(
    run: RunOrLast = "last",
    stat: Annotated[bool, Option("--stat", "only count the lines of each file")] = False,
    repo: Repo = None,
    as_json: Json = False,
) -> None:
    """Show a run's changes. When piped, this is a patch that `git apply` takes."""
    with view_run(caller := this_process(repo), run) as kept:
        diffs = file_diffs(caller, kept)
        if as_json:
            print_json(stats(diffs))
        else:
            (show_stat if stat else show_diff)(diffs)


def apply(
    run: RunName,
    policy: Annotated[str | None, Option("--policy FILE", "judge by this instead of the run's own")] = None,
    only: Annotated[Words, Option("--only PATH", "take this part, also a discarded one", action="append")] = (),
    only_allowed: Annotated[bool, Option("--only-allowed", "take the permitted part of a refused run")] = False,
    overwrite: Annotated[bool, Option("--overwrite", "land despite a conflict; `undo` restores")] = False,
    markers: Annotated[bool, Option("--markers", "land conflicting text with git's conflict markers")] = False,
    commits: Annotated[bool, Option("--commits", "also land its commits, as sandboxrun/RUN")] = False,
    repo: Repo = None,
    as_json: Json = False,
) -> int:
    """Judge a kept run again, and land it."""
    choice = ApplyOptions(
        policy=policy, only=only, only_allowed=only_allowed, overwrite=overwrite, markers=markers, commits=commits
    )
    caller = this_process(repo)
    report = apply_run(caller, run, choice)
    flags = {"--only-allowed": only_allowed, "--overwrite": overwrite, "--markers": markers, "--commits": commits}
    words = [*(["--policy", policy] if policy else []), *only_options(only), *filter(flags.get, flags)]
    retry = " ".join(["apply", str(report.run), *map(quote, caller.redact(words))])
    return conclude(report, as_json, retry=retry)


def undo(
    run: RunName,
    last: Annotated[bool, Option("--last", "take back only its latest landing")] = False,
    repo: Repo = None,
    as_json: Json = False,
) -> int:
    """Take back all that a run has landed."""
    return conclude(undo_run(this_process(repo), run, last=last), as_json, is_undo=True)


def exec_(
    run: RunName,
    argv: Annotated[Words, Argument("COMMAND", "with its arguments, after `--`", nargs="+")],
    repo: Repo = None,
) -> int:
    """Run a command on a snapshot of a run, with no network. What it writes is thrown away."""
    with view_run(caller := this_process(repo), run, whole=True) as kept:
        return exec_in(caller, kept, tuple(argv))


def drop(run: RunName, repo: Repo = None, as_json: Json = False) -> None:
    """Delete a run, with its unlanded work and its undo data."""
    dropped = keeping.drop(this_process(repo), run)
    print_result(as_json, {"dropped": dropped}, f"Dropped run {dropped}.")


def gc(
    older_than: Annotated[str, Option("--older-than TIME")] = f"{retention.UNDO_SECONDS // 86400}d",
    max_size: Annotated[str, Option("--max-size SIZE", "for each repository")] = f"{retention.UNDO_BYTES >> 30}GiB",
    as_json: Json = False,
) -> None:
    """Free old undo data. Unlanded work, and files that a run deleted, stay."""
    bounds = parsed(parse_time, "--older-than", older_than), parsed(parse_size, "--max-size", max_size)
    freed = collect_garbage(this_process(), *bounds)
    text = f"Freed {show_size(freed.bytes)}. {count(len(freed.expired), 'run')} can no longer be undone."
    print_result(as_json, freed, text)


def export(
    run: RunName,
    output: Annotated[str, Option("-o --output FILE", required=True)],
    repo: Repo = None,
    as_json: Json = False,
) -> None:
    """Write a run's changes to a bundle, for `import` to judge elsewhere."""
    with view_run(caller := this_process(repo), run) as kept:
        manifest = export_run(caller, kept, output)
    text = f"Wrote {count(len(manifest.items), 'change')} of run {manifest.run} to {output}."
    print_result(as_json, {"run": manifest.run, "bundle": output, "changes": len(manifest.items)}, text)


def import_(
    file: Annotated[str, Argument("FILE")],
    policy: PolicyName = None,
    profile: Profile = None,
    user: Annotated[str | None, Option("--user ID", "on whose behalf")] = None,
    review: Annotated[bool, Option("--review", "hold the changes, even when they pass")] = False,
    report: Annotated[str | None, Option("--report FILE", "write the JSON report")] = None,
    repo: Repo = None,
    as_json: Json = False,
) -> int:
    """Judge a bundle from scratch, and land it. Nothing in it is trusted."""
    report_file = ReportFile(report) if report else None
    argv, caller = ("sandboxrun", "import", file), this_process(repo)
    request = Request(caller=caller, argv=argv, bundle=file, policy=policy, profile=profile, user=user, review=review)
    result = pipeline.run(request)
    if report_file:
        report_file.write(result)
    return conclude(result, as_json)
