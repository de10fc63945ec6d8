"""The Python API. It calls the same pipeline as the command line, and is safe from threads."""

import os
import signal
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import IO, Any, TypedDict, Unpack

from msgspec import structs

from sandboxrun.admission.admit import Request
from sandboxrun.agents.access import agent_secrets
from sandboxrun.caller import Caller
from sandboxrun.errors import UsageError
from sandboxrun.fs import stored
from sandboxrun.judge.findings import Finding
from sandboxrun.pipeline import run as pipeline
from sandboxrun.pipeline.apply import ApplyOptions, apply_run
from sandboxrun.pipeline.kept import drop, open_kept, undo
from sandboxrun.signals import Interrupts
from sandboxrun.store.diff import file_diffs
from sandboxrun.store.patch import patch_lines
from sandboxrun.store.runs import Report

Path = str | os.PathLike[str]
Stream = int | IO[Any] | None
_PASSED_AS_GIVEN = ("review", "profile", "task", "parent", "workspace", "isolation")


class Options(TypedDict, total=False):
    """The options of `run` and `run_async`. Those with no comment mean the same as on the command line."""

    policy: Path | None
    repo: Path | None
    allow_hosts: Sequence[str]
    review: bool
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


class Result(Report, frozen=True, kw_only=True, dict=True):
    """The report, and what can be done with its run. A method that cannot do its job raises SandboxrunError."""

    @property
    def stdout(self) -> bytes:
        """What the command printed, if the run had the option `capture`."""
        return bytes(self.__dict__.get("stdout", b""))

    @property
    def stderr(self) -> bytes:
        return bytes(self.__dict__.get("stderr", b""))

    def to_json(self) -> str:
        return stored.to_json(self)

    def diff(self) -> str:
        """Return the run's changes as a patch for `git apply`. `os.fsencode` gives its exact bytes."""
        with self._kept() as (caller, run), open_kept(caller, run) as kept:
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
    ) -> "Result":
        paths = _words("only", only)
        choice = ApplyOptions(
            policy=_text(policy),
            only=paths,
            only_allowed=only_allowed,
            overwrite=overwrite,
            markers=markers,
            commits=commits,
        )
        with self._kept() as (caller, run):
            return _result(apply_run(caller, run, choice), self.__dict__["options"])

    def undo(self) -> "Result":
        with self._kept() as (caller, run):
            return _result(undo(caller, run), self.__dict__["options"])

    def drop(self) -> None:
        with self._kept() as (caller, run):
            drop(caller, run)

    @contextmanager
    def _kept(self) -> Iterator[tuple[Caller, str]]:
        if self.run is None:
            hint = "see this result's `error` and `findings`"
            raise UsageError("the command never started, so there is no run", hint)
        caller = _caller(self.__dict__["options"])
        try:
            yield caller, self.run
        except Exception as error:
            raise caller.explain(error) from None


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
    import asyncio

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


def _run(argv: Sequence[Path], options: Options, interrupts: Interrupts) -> Result:
    if unknown := options.keys() - Options.__optional_keys__:
        raise TypeError(f"run() has no option {min(unknown)!r}")
    # The result's methods act from where the run was started, whatever the process has changed since.
    environ = os.environ if options.get("env") is None else options["env"]
    options = options | {"cwd": os.path.abspath(options.get("cwd") or "."), "env": dict(environ or {})}
    caller, data = _caller(options), options.get("input") or b""
    caller.interrupts = interrupts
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
            allow_hosts=_words("allow_hosts", options.get("allow_hosts", ())),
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


def _caller(options: Options) -> Caller:
    repo, on_event = options.get("repo"), options.get("on_event")

    def notify(finding: Finding) -> None:
        try:
            if on_event:
                on_event(finding)
        except Exception:  # a fault in the callback must not end the supervision of the run
            import logging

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
