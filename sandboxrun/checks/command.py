"""Running a check's command in a sandbox of its own, with no network and no keys. What it writes is thrown away."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from msgspec import Struct

from sandboxrun.caller import Caller
from sandboxrun.errors import CommandNotRunnable, Interrupted, NoIsolation, PolicyError, UsageError
from sandboxrun.fs.host import find_command
from sandboxrun.judge.rules import Rules
from sandboxrun.linux.libc import memory_file
from sandboxrun.linux.process import HELPER_SECONDS
from sandboxrun.policy.items import Check
from sandboxrun.policy.values import parse_time
from sandboxrun.repo.state import Location, temporary_run
from sandboxrun.sandbox.backends import SandboxChoice
from sandboxrun.sandbox.job import Execution, Job
from sandboxrun.sandbox.launcher import launch
from sandboxrun.secrets.variables import is_secret_variable
from sandboxrun.threads import start_thread, thread_group
from sandboxrun.workspace.repository import open_repository
from sandboxrun.workspace.states import Patch

_TAIL_BYTES = 2000
_TAIL_LINES = 20


class CheckSandbox(Struct, frozen=True):
    """A runner of checks' commands, which uses the same kind of sandbox as the run's own command."""

    caller: Caller
    location: Location
    rules: Rules
    choice: SandboxChoice

    def failure_of(self, check: Check, patches: Sequence[Patch] = ()) -> str | None:
        """Run the command on the repository with these patches, and say why it failed if it did."""
        tail = bytearray()
        try:
            execution = self._launch(check, patches, tail)
        except (CommandNotRunnable, NoIsolation, UsageError, PolicyError) as error:
            return f"it could not run: {error.message}"
        if execution.failure:
            raise execution.failure
        if execution.ending.cause == "signal":
            raise Interrupted(execution.ending.signal)
        if execution.ending.cause == "limit":
            problem = next((f.message for f in execution.change_set.findings), f"it did not end within {check.timeout}")
        elif execution.ending.exit_code:
            problem = f"it exited with {execution.ending.exit_code}"
        else:
            return None
        output = "\n".join(tail.decode(errors="replace").strip().splitlines()[-_TAIL_LINES:])
        return f"{problem}: {output}" if output else problem

    def _launch(self, check: Check, patches: Sequence[Patch], tail: bytearray) -> Execution:
        with thread_group(), memory_file() as nothing, _tail_pipe(tail) as output:
            streams = (nothing.fileno(), output, output)
            return self.execute(check.run, patches, streams, cwd=self.location.repo, check=check)

    def execute(
        self,
        argv: tuple[str, ...],
        patches: Sequence[Patch],
        streams: tuple[int, int, int],
        *,
        cwd: str,
        check: Check | None = None,
    ) -> Execution:
        """Run a command on the repository with these patches. It is that of the `check`, or else the user's own."""
        keys = self.rules.policy.secret_variables
        environ = {
            name: text for name, text in self.caller.environ.items() if not (name in keys or is_secret_variable(name))
        }
        with thread_group(), temporary_run(self.location) as run:
            job = Job(
                argv=argv,
                program=_find_program(argv[0], environ, cwd, patches, self.location.repo),
                cwd=cwd,
                environ=environ,
                streams=streams,
                choice=self.choice,
                patches=patches,
                timeout=parse_time(check.timeout) if check else None,
                is_throwaway=True,
                is_check=bool(check),
            )
            return launch(job, open_repository(self.caller, self.location.repo, self.rules, run), run)


@contextmanager
def _tail_pipe(tail: bytearray) -> Iterator[int]:
    """Yield a descriptor to write to, and keep only the end of what is written."""
    reader, writer = os.pipe()

    def read() -> None:
        with open(reader, "rb", buffering=0) as pipe:
            while chunk := pipe.read(1 << 16):
                tail[:] = (tail + chunk)[-_TAIL_BYTES:]

    thread = start_thread("check output", read)
    try:
        yield writer
    finally:
        os.close(writer)
        thread.join(HELPER_SECONDS)


def _find_program(name: str, environ: Mapping[str, str], cwd: str, patches: Sequence[Patch], repo: str) -> str:
    """Find a command's program. It may be a script that only the patches have."""
    path = os.path.abspath(os.path.join(cwd, name))
    is_patched = any(change.after and f"{repo}/{change.path}" == path for patch in patches for change in patch.changes)
    return path if "/" in name and is_patched else find_command(name, environ, cwd)
