"""Listing, landing and deleting kept runs."""

import time
from typing import Annotated

import msgspec
from typer import Option

from sandboxrun.cli.caller import this_process
from sandboxrun.cli.commands.common import Json, Repo, RunName, conclude, out, parsed, print_json
from sandboxrun.cli.diff import show_diff, show_stat, stats
from sandboxrun.cli.summary import summary
from sandboxrun.cli.text import count, escape, quote
from sandboxrun.pipeline.afterwards import apply as applying
from sandboxrun.pipeline.afterwards import cleanup, retention
from sandboxrun.pipeline.afterwards.diff import file_diffs
from sandboxrun.pipeline.afterwards.kept import describe_runs, open_kept
from sandboxrun.policy.units import parse_size, parse_time, show_size

_SHOWN = 20


def runs(
    limit: Annotated[int | None, Option("--limit", "-n", min=0, help="Default: 20, and all with --json.")] = None,
    everywhere: Annotated[bool, Option("--all", help="Those of every repository.")] = False,
    repo: Repo = None,
    as_json: Json = False,
) -> None:
    """List this repository's runs, the newest first."""
    limit = _SHOWN if limit is None and not as_json else limit
    listed = describe_runs(this_process(repo), everywhere=everywhere, limit=limit)
    if as_json:
        print_json(listed)
        return
    lines = [out().paint(f"{'RUN':<12}{'STARTED':<18}{'STATUS':<16}{'PATHS':>7}  COMMAND", "bold")]
    for run in listed:
        started = time.strftime("%Y-%m-%d %H:%M", time.localtime(run.started))
        command = f"[{run.repo}] " * everywhere + " ".join(map(quote, run.argv))[:60]
        lines.append(f"{run.run:<12}{started:<18}{run.status:<16}{run.changes:>7,}  {escape(command)}")
    out().say(*lines if listed else ["No runs here yet. Try: sandboxrun -- COMMAND"])


def show(run: RunName = "last", repo: Repo = None, as_json: Json = False) -> None:
    """Show a run's report, with every change and finding."""
    with open_kept(this_process(repo), run) as kept:
        report = kept.current_report
        if as_json:
            print_json(msgspec.to_builtins(report) | {"status": kept.status})
            return
        headline, *details = summary(out(), report, whole=True)
        command = escape(" ".join(map(quote, report.command.argv)))
        status = [f"  since then: {kept.status}"] if kept.status != report.outcome else []
        if kept.status == "partly applied":
            headline = f"sandboxrun: partly applied (run {report.run}); it ended as {kept.report.outcome}"
            status = [f"  in the repository now: {escape(', '.join(change.path for change in kept.landed))}"]
            details[-1] = f"  next: sandboxrun diff {report.run} · sandboxrun undo {report.run}"
        out().say(headline, *status, f"  command: {command}", *details)


def diff(
    run: RunName = "last",
    stat: Annotated[bool, Option("--stat", help="Only count the lines of each file.")] = False,
    repo: Repo = None,
    as_json: Json = False,
) -> None:
    """Show a run's changes. When piped, this is a patch that `git apply` takes."""
    caller = this_process(repo)
    with open_kept(caller, run) as kept:
        diffs = file_diffs(caller, kept)
        if as_json:
            print_json(stats(diffs))
        else:
            (show_stat if stat else show_diff)(diffs)


def apply(
    run: RunName,
    policy: Annotated[str | None, Option(metavar="FILE", help="Judge by this instead of the run's own.")] = None,
    only: Annotated[list[str] | None, Option(metavar="PATH", help="Take this part, also a discarded one.")] = None,
    only_allowed: Annotated[bool, Option("--only-allowed", help="Take the permitted part of a refused run.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Win a conflict; `undo` brings the loser back.")] = False,
    commits: Annotated[bool, Option("--commits", help="Also land its commits, as sandboxrun/RUN.")] = False,
    repo: Repo = None,
    as_json: Json = False,
) -> int:
    """Judge a kept run again, and land it."""
    choice = applying.Choice(
        policy=policy, only=only or (), only_allowed=only_allowed, overwrite=overwrite, commits=commits
    )
    report = applying.apply(this_process(repo), run, choice)
    words = ["--policy", policy] if policy else []
    words += [word for path in choice.only for word in ("--only", path)]
    words += ["--only-allowed"] * only_allowed + ["--overwrite"] * overwrite + ["--commits"] * commits
    return conclude(report, as_json, " ".join(["apply", str(report.run), *map(quote, words)]))


def undo(run: RunName, repo: Repo = None, as_json: Json = False) -> int:
    """Take back all that a run has landed."""
    return conclude(applying.undo(this_process(repo), run), as_json, "undo")


def drop(run: RunName, repo: Repo = None, as_json: Json = False) -> None:
    """Delete a run, with its unlanded work and its undo data."""
    dropped = cleanup.drop(this_process(repo), run)
    print_json({"dropped": dropped}) if as_json else out().say(f"Dropped run {dropped}.")


def gc(
    older_than: Annotated[str, Option(metavar="TIME")] = f"{retention.UNDO_SECONDS // 86400}d",
    max_size: Annotated[str, Option(metavar="SIZE", help="For each repository.")] = f"{retention.UNDO_BYTES >> 30}GiB",
    as_json: Json = False,
) -> None:
    """Free old undo data. Unlanded work, and files that a run deleted, stay."""
    bounds = parsed(parse_time, "--older-than", older_than), parsed(parse_size, "--max-size", max_size)
    freed = cleanup.collect_garbage(this_process(), *bounds)
    text = f"Freed {show_size(freed.bytes)}. {count(len(freed.expired), 'run')} can no longer be undone."
    print_json(freed) if as_json else out().say(text)
