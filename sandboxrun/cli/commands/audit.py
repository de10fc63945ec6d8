"""Reading, verifying and delivering the audit trail."""

import itertools
import os
import re
import select
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from datetime import UTC, datetime
from typing import Annotated, get_args

from msgspec.structs import replace

from sandboxrun.audit import outbox, reader
from sandboxrun.audit.chain import trail_path
from sandboxrun.audit.reader import AnyTrail, Query, Record, SharedTrail, describe, open_trail, search, start_of_last
from sandboxrun.cli.arguments import Argument, Option
from sandboxrun.cli.caller import current_folder, this_process
from sandboxrun.cli.commands.common import DEFAULT_LIMIT, Json, Limit, Words, out, parsed, print_json, print_result
from sandboxrun.cli.text import Screen, count, escape
from sandboxrun.errors import UsageError
from sandboxrun.fs import stored
from sandboxrun.policy.document import suggest
from sandboxrun.policy.values import parse_time
from sandboxrun.repo.state import refuse_nesting, repository_folders, state_path
from sandboxrun.store.ledger import is_shared, open_shared
from sandboxrun.store.runs import Outcome, list_runs
lazy from sandboxrun.audit.delivery import deliver

_BATCH = 100
_POLL_MILLISECONDS = 200


def audit(
    action: Annotated[str | None, Argument("verify|flush", nargs="?", choices=("verify", "flush"))] = None,
    run: Annotated[str, Option("--run RUN", "an id, a prefix, or `last`")] = "",
    parent: Annotated[str, Option("--parent RUN", "this run's delegates, at any depth")] = "",
    user: Annotated[str | None, Option("--user ID")] = None,
    outcome: Annotated[str | None, Option("--outcome NAME", "such as promoted, refused or denied")] = None,
    event: Annotated[str | None, Option("--event NAME", "such as run, apply or undo")] = None,
    task: Annotated[str | None, Option("--task NAME")] = None,
    since: Annotated[str, Option("--since TIME", "such as 2h, 2030-01-31 or 2030-01-31T09:00Z")] = "",
    label: Annotated[Words, Option("--label KEY=VALUE", action="append")] = (),
    path: Annotated[str, Option("--path PATH", "a file or folder, from the repository's top")] = "",
    repo: Annotated[str | None, Option("--repo DIR", "default: every repository")] = None,
    limit: Limit = None,
    follow: Annotated[bool, Option("-f --follow", "keep printing; with --json, one record a line")] = False,
    head: Annotated[str | None, Option("--head HASH", "for verify, from a sink's latest message")] = None,
    local: Annotated[bool, Option("--local", "read this machine's trail, even if SANDBOXRUN_LEDGER is set")] = False,
    as_json: Json = False,
) -> int:
    """Show the end of the audit trail, verify it, or flush it to the sinks.

    `verify` looks for edited, removed or reordered records, and with --head also notices if the end was cut off.
    `flush` sends every sink the records that it still lacks, and waits for that.
    """
    if not all("=" in pair for pair in label):
        raise UsageError("--label takes KEY=VALUE", "for example: --label room=ops")
    fields = {"user": user, "outcome": outcome, "event": event, "task": task, "repo": repo and os.path.realpath(repo)}
    query = Query(
        fields={key: value for key, value in fields.items() if value is not None},
        labels=dict(pair.split("=", 1) for pair in label),
        run=_run_id(run, repo),
        parent=_run_id(parent, repo),
        since=since and parsed(_moment, "--since", since),
        path=os.path.normpath(f"/{path}").strip("/"),
    )
    if head is not None and action != "verify":
        raise UsageError("--head goes with `audit verify`", "as in `sandboxrun audit verify --head HASH`")
    if action and (query != Query() or limit is not None or follow):
        raise UsageError(f"`audit {action}` covers the whole trail", "leave out the options that choose records")
    if action:
        return _verify(head, local, as_json) if action == "verify" else _flush(as_json)
    limit = DEFAULT_LIMIT if limit is None and (follow or not as_json) else limit
    batches = _batches(query, limit, follow, local)
    if as_json and not follow:
        _print_array(batches)
    elif not _print_lines(batches, as_json) and not follow:
        known = [*get_args(Outcome)]
        advice = f" For --outcome, {suggest(outcome, known)}" if outcome and outcome not in known else ""
        out().say(f"No records match.{advice}")
    return 0


def _verify(head: str | None, local: bool, as_json: bool) -> int:
    if head is not None and not re.fullmatch("[0-9a-fA-F]{64}", head):
        raise UsageError("--head takes a record's whole hash", "copy its 64 digits from a sink's latest message")
    state, local = _state(), local or not is_shared(os.environ)
    with _opener(local) as opened, opened() as trail:
        result = reader.verify(trail, head and head.lower())
    if local and result.ok and not result.records and _has_runs(state):
        result = replace(result, ok=False, line=1, problem="it is empty although runs are kept: it was removed")
    if as_json:
        print_json(result)
    elif result.ok:
        out().say(f"The audit trail is intact: {count(result.records, 'record')}. Its head is {result.head}.")
        if trail.is_torn:
            out().say("It ends in half a line, as a crash leaves one. The next record replaces that.")
    else:
        where = trail_path(state) if local else "the shared ledger"
        out().say(escape(f"{where}: line {result.line}: {result.problem}"))
    return 0 if result.ok else 1


def _flush(as_json: bool) -> int:
    state = _state()
    deliveries = [deliver(state, folder, os.environ) for folder in outbox.outboxes(state)]
    lines = [_delivery_line(each) for each in deliveries] or ["No run has named a sink yet."]
    print_result(as_json, deliveries, *lines)
    return int(any(each.problem for each in deliveries))


def _state() -> str:
    refuse_nesting()
    return state_path(os.environ, current_folder())


@contextmanager
def _opener(local: bool) -> Iterator[Callable[[], AbstractContextManager[AnyTrail]]]:
    """Yield a function that opens the trail as it is then. A shared trail is read on a single connection."""
    state = _state()
    if local or not is_shared(os.environ):
        yield lambda: open_trail(state)
        return
    with closing(open_shared(state, os.environ)) as ledger:
        yield lambda: nullcontext(SharedTrail(ledger))


def _run_id(name: str, repo: str | None) -> str:
    if name != "last":
        return name
    query = Query(fields={"repo": this_process(repo).find_repository(), "event": "run"})
    with open_trail(_state()) as trail:
        for _, _, record in search(trail.lines_backwards(), query):
            if record.get("run"):
                return str(record["run"])
    raise UsageError("this repository has no recorded run", "leave `last` out, or name a repository with --repo")


def _moment(text: str) -> str:
    try:
        if re.match(r"\d{4}-", text):
            moment = datetime.fromisoformat(text).astimezone(UTC)
        else:
            moment = datetime.fromtimestamp(max(time.time() - parse_time(text), 0), UTC)
    except ValueError, OverflowError:
        raise ValueError("write an age such as 2h, or a date such as 2030-01-31 or 2030-01-31T09:00Z") from None
    return moment.isoformat(timespec="seconds").replace("+00:00", "Z")


def _batches(query: Query, limit: int | None, follow: bool, local: bool) -> Iterator[list[tuple[bytes, Record]]]:
    bookmark, output = None, select.poll()
    output.register(1, 0)  # reports only that nobody reads our output any more

    def warn() -> None:
        Screen(2).say("sandboxrun: passed over a damaged line; `sandboxrun audit verify` finds it")

    with _opener(local) as opened:
        while True:
            with opened() as trail:
                if bookmark:
                    start = trail.resume(bookmark)
                else:
                    start = 0 if limit is None else start_of_last(trail, query, limit)
                found = ((line, record) for _, line, record in search(trail.lines(start), query, warn))
                while not output.poll(0) and (batch := list(itertools.islice(found, _BATCH))):
                    yield batch
                bookmark = trail.bookmark(trail.end)
            if not follow or output.poll(_POLL_MILLISECONDS):
                return


def _json(line: bytes, record: Record) -> str:
    return line.decode().strip().replace("\r", "") if line.isascii() else stored.to_json(record)


def _print_array(batches: Iterator[list[tuple[bytes, Record]]]) -> None:
    screen = out()
    screen.say("[", end="")
    for number, batch in enumerate(batches):
        screen.say(",\n" * bool(number) + ",\n".join(_json(*found) for found in batch), end="")
    screen.say("]")


def _print_lines(batches: Iterator[list[tuple[bytes, Record]]], as_json: bool) -> bool:
    """Print the records, and tell whether there were any."""
    screen, batch = out(), None
    for batch in batches:
        if as_json:
            screen.say(*(_json(*found) for found in batch))
        else:
            screen.say(*(escape(line) for _, record in batch for line in describe(record)))
    return batch is not None


def _has_runs(state: str) -> bool:
    return any(run.has_report() for folder in repository_folders(state) for run in list_runs(state, folder))


def _delivery_line(delivery: outbox.Delivery) -> str:
    stuck = f"{delivery.waiting:,} waiting: {delivery.problem}. To give it up, delete {delivery.outbox}"
    status = stuck if delivery.problem else "up to date"
    return f"{delivery.sink}, for {delivery.repo}: sent {count(delivery.sent, 'record')}; {status}"
