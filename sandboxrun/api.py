"""The Python API. It calls the same pipeline as the command line, and is safe from threads."""

import os
import signal
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import IO, Any, Self, TypedDict, Unpack
lazy import asyncio
lazy import logging

from msgspec import structs

from sandboxrun.admission.admit import Request
from sandboxrun.agents.access import agent_secrets
from sandboxrun.caller import Caller
from sandboxrun.errors import UsageError
from sandboxrun.fs import stored
from sandboxrun.judge.findings import Finding
from sandboxrun.pipeline import run as pipeline
from sandboxrun.pipeline.apply import ApplyOptions, apply_run
from sandboxrun.pipeline.kept import drop, view_run
from sandboxrun.pipeline.undo import undo_run
from sandboxrun.policy.grants import UserGrants
from sandboxrun.signals import Interrupts
from sandboxrun.store.diff import file_diffs
from sandboxrun.store.patch import patch_lines
from sandboxrun.store.runs import Report

type Path = str | os.PathLike[str]
type Stream = int | IO[Any] | None
_PASSED_AS_GIVEN = ("review", "profile", "task", "parent", "workspace", "isolation", "land", "start_from")


class Options(TypedDict, total=False):
    """The options of `run` and `run_async`. Those with no comment mean the same as on the command line."""

    policy: Path | None
    repo: Path | None
    allow_hosts: Sequence[str]
    mounts: Sequence[Path]  # --mount
    reveal: Sequence[Path]
    variables: Sequence[str]  # --env
    publish: Sequence[int]
    review: bool
    land: str
    start_from: str | None  # --from
    user: str | None
    profile: str | None
    task: str | None
    parent: str | None
    labels: Mapping[str, str]
    env_file: Path | None
    workspace: str
    isolation: str
    cwd: Path | None  # default: the current folder
    env: Mapping[str, str] | None  # sandboxrun's own environment; default: this process's
    input: bytes | str | None  # for stdin, which is otherwise empty
    stdout: Stream  # default: this process's
    stderr: Stream
    capture: bool  # put the output in the result instead
    on_event: Callable[[Finding], object] | None  # any thread may call this, with each finding as it happens


class _RunMethods:
    """What can be done with a run. A method that cannot do its job raises SandboxrunError."""

    __slots__ = ()

    def _run_id(self) -> str | None:
        raise NotImplementedError

    def diff(self) -> str:
        """Return the run's changes as a patch for `git apply`. `os.fsencode` gives its exact bytes."""
        with self._kept() as (caller, run), view_run(caller, run) as kept:
            return os.fsdecode(b"".join(line for diff in file_diffs(caller, kept) for line in patch_lines(diff)))

    def apply(
        self,
        *,
        only: Sequence[str] = (),
        only_allowed: bool = False,
        overwrite: bool = False,
        markers: bool = False,
        commits: bool = False,
        policy: Path | None = None,
    ) -> Result:
        """Judge the run's changes again, and land them if they pass."""
        choice = ApplyOptions(
            policy=_text(policy),
            only=_words("only", only),
            only_allowed=only_allowed,
            overwrite=overwrite,
            markers=markers,
            commits=commits,
        )
        with self._kept() as (caller, run):
            return _result(apply_run(caller, run, choice), vars(self)["options"])

    def undo(self, *, last: bool = False) -> Result:
        """Take back all that the run has landed, or only its latest landing."""
        with self._kept() as (caller, run):
            return _result(undo_run(caller, run, last=last), vars(self)["options"])

    def drop(self) -> None:
        """Delete the run, with its unlanded work and its undo data."""
        with self._kept() as (caller, run):
            drop(caller, run)

    @contextmanager
    def _kept(self) -> Iterator[tuple[Caller, str]]:
        if (run := self._run_id()) is None:
            hint = "see this result's `error` and `findings`"
            raise UsageError("the command never started, so there is no run", hint)
        caller = _caller(vars(self)["options"])
        try:
            yield caller, run
        except Exception as error:
            raise caller.explain(error) from None


class Result(Report, _RunMethods, frozen=True, kw_only=True, dict=True):
    """The report on a run that has ended, or on an `apply` or an `undo`."""

    def _run_id(self) -> str | None:
        return self.run

    @property
    def stdout(self) -> bytes:
        """What the command printed, if the run had the option `capture`."""
        return bytes(self.__dict__.get("stdout", b""))

    @property
    def stderr(self) -> bytes:
        return bytes(self.__dict__.get("stderr", b""))

    def to_json(self) -> str:
        return stored.to_json(self)


class LiveRun(_RunMethods):
    """A run that goes on in the background. As a context manager, it stops the run at the end of the block."""

    def __init__(self, argv: Sequence[Path], options: Options) -> None:
        self.run: str | None = None  # its id, or None if the command never started
        self.options, self._interrupts, started = _pinned(options), Interrupts(), threading.Event()
        weakref.finalize(self, self._interrupts.close)

        def on_start(run: str) -> None:
            self.run = run
            started.set()

        pool = ThreadPoolExecutor(1, "sandboxrun")
        self._ended = pool.submit(_run, argv, self.options, self._interrupts, on_start)
        self._ended.add_done_callback(lambda _: started.set())
        pool.shutdown(wait=False)
        started.wait()
        if self._ended.done():
            self._ended.result()  # this raises if the options were wrong

    def _run_id(self) -> str | None:
        return self.run

    def wait(self, timeout: float | None = None) -> Result:
        """Wait for the run to end. This raises TimeoutError if it has not within `timeout` seconds."""
        return self._ended.result(timeout)

    def stop(self) -> Result:
        """Send the command SIGTERM, and wait until every process is gone. What has not landed is kept."""
        if not self._ended.done():
            self._interrupts.send(signal.SIGTERM)
        return self.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


def start(argv: Sequence[Path], **options: Unpack[Options]) -> LiveRun:
    """Start a command as `run` does, and return while it is running."""
    return LiveRun(argv, options)


def run(argv: Sequence[Path], **options: Unpack[Options]) -> Result:
    """Run a command confined. Every outcome is a Result, refusals and errors too."""
    with closing(Interrupts()) as interrupts, ThreadPoolExecutor(1) as pool:
        # The run has a thread of its own, so that a KeyboardInterrupt here ends the command and keeps its work.
        future = pool.submit(_run, argv, options, interrupts)
        try:
            return future.result()
        except BaseException:
            interrupts.send(signal.SIGTERM)
            raise


async def run_async(argv: Sequence[Path], **options: Unpack[Options]) -> Result:
    """Run a command as `run` does. Cancelling ends the command, keeps its work, and waits for every process to end."""
    # A few runs would fill the event loop's own pool, so each has its own.
    with closing(Interrupts()) as interrupts, ThreadPoolExecutor(1, "sandboxrun") as pool:
        ended = asyncio.wrap_future(pool.submit(_run, argv, options, interrupts))
        try:
            return await asyncio.shield(ended)
        finally:
            while not ended.done():
                interrupts.send(signal.SIGTERM)
                with suppress(asyncio.CancelledError):
                    await asyncio.wait([ended])


def _run(
    argv: Sequence[Path], options: Options, interrupts: Interrupts, on_start: Callable[[str], None] = lambda _: None
) -> Result:
    if unknown := options.keys() - Options.__optional_keys__:
        raise TypeError(f"run() has no option {min(unknown)!r}")
    options = _pinned(options)
    caller, data = _caller(options), options.get("input") or b""
    caller.interrupts, caller.on_start = interrupts, on_start
    as_given: dict[str, Any] = {name: value for name, value in options.items() if name in _PASSED_AS_GIVEN}
    with ExitStack() as stack:
        stdin = stack.enter_context(tempfile.TemporaryFile())
        captured = [stack.enter_context(tempfile.TemporaryFile()) for _ in range(2) if options.get("capture")]
        stdin.write(data.encode() if isinstance(data, str) else data)
        stdin.seek(0)
        out, err = captured or (options.get("stdout"), options.get("stderr"))
        request = Request(
            caller=caller,
            argv=_words("argv", argv),
            policy=_text(options.get("policy")),
            env_file=_text(options.get("env_file")),
            grants=UserGrants(
                host=_words("allow_hosts", options.get("allow_hosts", ())),
                mount=_words("mounts", options.get("mounts", ())),
                reveal=_words("reveal", options.get("reveal", ())),
                env=_words("variables", options.get("variables", ())),
            ),
            publish=tuple(options.get("publish", ())),
            labels={str(key): str(value) for key, value in options.get("labels", {}).items()},
            user=None if (user := options.get("user")) is None else str(user),
            streams=(stdin.fileno(), _descriptor(out, 1), _descriptor(err, 2)),
            **as_given,
        )
        result = _result(pipeline.run(request), options)
        for name, file in zip(("stdout", "stderr"), captured, strict=False):
            file.seek(0)
            result.__dict__[name] = file.read()
    return result


def _pinned(options: Options) -> Options:
    """Fix the folder and the environment, so that methods act from where the run was started."""
    environ = os.environ if options.get("env") is None else options["env"]
    return options | {"cwd": os.path.abspath(options.get("cwd") or "."), "env": dict(environ or {})}


def _caller(options: Options) -> Caller:
    repo, on_event = options.get("repo"), options.get("on_event")

    def notify(finding: Finding) -> None:
        try:
            if on_event:
                on_event(finding)
        except Exception:  # a fault in the callback must not end the supervision of the run
            logging.getLogger("sandboxrun").exception("on_event failed")

    return Caller(str(options["cwd"]), options["env"] or {}, agent_secrets, _text(repo) if repo else None, notify)


def _result(report: Report, options: Options) -> Result:
    result = Result(**structs.asdict(report))
    result.__dict__["options"] = options
    return result


def _words(name: str, words: Sequence[Path]) -> tuple[str, ...]:
    if isinstance(words, str | bytes):
        raise TypeError(f"{name} is a list of strings, not one string")
    return tuple(os.fsdecode(word) for word in words)


def _text(path: Path | None) -> str | None:
    return None if path is None else os.fspath(path)


def _descriptor(stream: Stream, default: int) -> int:
    if stream is None:
        return default
    return stream if isinstance(stream, int) else stream.fileno()
