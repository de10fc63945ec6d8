"""Running the attempts one after another, each with the same piped input."""

import os
import select
import stat
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from msgspec.structs import replace

from sandboxrun.admission.admit import Admission, narrowed
from sandboxrun.judge.changes import changes_without
from sandboxrun.judge.findings import Finding, refused_paths
from sandboxrun.linux.libc import write_all
from sandboxrun.policy.load import with_profile
from sandboxrun.retries.steps import Attempt, Step
from sandboxrun.store.runs import Report, find_run
from sandboxrun.threads import start_thread, thread_group
from sandboxrun.workspace.states import Patch

_MAX_REASONS = 50
_BLOCK = select.PIPE_BUF  # a write of this size to a ready pipe never blocks


def run_with_retries(
    admission: Admission, attempt: Attempt, steps: Sequence[Step], run_attempt: Callable[[Admission, Attempt], Report]
) -> Report:
    """Return the report of the last attempt. Only that attempt's output reaches stdout."""
    stdin, stdout, stderr = admission.request.streams
    profile, state = admission.policy.recovery.reduce_to, admission.location.state
    reduced = narrowed(admission, with_profile(admission.sources, profile)) if profile else admission
    with thread_group(), tempfile.TemporaryFile(dir=state) as spool:
        replay = _Replay(stdin, spool.fileno())
        for step in steps:
            with replay.from_the_start() as source, tempfile.TemporaryFile(dir=state) as output:
                streams = (source, stdout if step == "escalate" else output.fileno(), stderr)
                request = replace(admission.request, streams=streams)
                report = run_attempt(replace(admission, request=request), replace(attempt, on_refusal=step))
                if report.step not in ("reprompt", "reduce"):
                    _copy_out(output.fileno(), stdout)
                    break
            if report.step == "reduce":
                admission = replace(reduced, request=replace(reduced.request, review=True))
            again = f"once more under the profile '{profile}', for review" if report.step == "reduce" else "again"
            attempt = _next_attempt(admission, attempt, report, again)
    return report


def _next_attempt(admission: Admission, attempt: Attempt, report: Report, again: str) -> Attempt:
    refusals = [finding for finding in report.findings if finding.action == "refuse"][:_MAX_REASONS]
    reasons = [f"{finding.path}: {finding.message}" if finding.path else finding.message for finding in refusals]
    more = ", …" if len(reasons) > 1 else ""
    message = f"attempt {attempt.number} was refused ({reasons[0]}{more}); trying {again}"
    admission.request.caller.notify(Finding("recovery", "warn", message))
    feedback = (
        "sandboxrun refused your previous attempt at this task:\n"
        + "".join(f"- {reason}\n" for reason in reasons)
        + "Your permitted changes are still in place, and the others are gone. Finish without repeating these.\n"
    )
    run = find_run(admission.location.state, admission.location.folder, str(report.run))
    landing = {change.path for change in report.changes}
    saved = run.load_changes()
    changes = [change for change in saved.changes if change.path in landing]
    carried = Patch(changes_without(changes, refused_paths(report.findings)), run.files)
    note = f"attempt {attempt.number} (run {report.run}) was refused, and tried {again}"
    return Attempt(
        attempt.number + 1,
        notes=(*attempt.notes, note),
        feedback=feedback,
        carried=carried,
        earlier=run,
        unknown_bases=saved.changed_first,
        findings=attempt.findings,
    )


def _copy_out(spool: int, stdout: int) -> None:
    position = 0
    with suppress(BrokenPipeError):  # the outcome stands even if nobody reads our output
        while chunk := os.pread(spool, 1 << 20, position):
            write_all(stdout, chunk)
            position += len(chunk)


class _Replay:
    """The same stdin for every attempt. A pipe is read only on demand, so one that stays open stalls nothing."""

    def __init__(self, source: int, spool: int) -> None:
        self._source, self._spool = source, spool
        mode = os.fstat(source).st_mode
        self._is_stream = stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)
        self._start = os.lseek(source, 0, os.SEEK_CUR) if stat.S_ISREG(mode) else None

    @contextmanager
    def from_the_start(self) -> Iterator[int]:
        if not self._is_stream:
            if self._start is not None:
                os.lseek(self._source, self._start, os.SEEK_SET)
            yield self._source
            return
        (reader, writer), stop = os.pipe(), os.eventfd(0)
        thread = start_thread("stdin", lambda: self._feed(writer, stop))
        try:
            yield reader
        finally:
            os.eventfd_write(stop, 1)
            thread.join()
            os.close(reader)
            os.close(stop)

    def _feed(self, writer: int, stop: int) -> None:
        position = 0
        with suppress(BrokenPipeError), open(writer, "wb", buffering=0) as pipe:
            while _is_ready(writer, select.POLLOUT, stop):
                if block := os.pread(self._spool, _BLOCK, position):
                    position += pipe.write(block)
                elif _is_ready(self._source, select.POLLIN, stop) and (fresh := os.read(self._source, 1 << 16)):
                    write_all(self._spool, fresh)
                else:
                    return


def _is_ready(fd: int, event: int, stop: int) -> bool:
    poller = select.poll()
    poller.register(fd, event)
    poller.register(stop, select.POLLIN)
    return stop not in dict(poller.poll())
