"""What the caller says. These are facts; the policy draws the conclusions."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Literal, TypeVar, get_args

from msgspec import Struct

from sandboxrun.errors import UsageError
from sandboxrun.judge.findings import Finding
from sandboxrun.sandbox.supervisor import Interrupts

T = TypeVar("T")
WorkspaceChoice = Literal["auto", "overlay", "copy"]
IsolationChoice = Literal["auto", "bwrap", "landlock"]


def _ignore(*_: object) -> None:
    pass


class Caller(Struct, frozen=True, kw_only=True):
    """Where any command is given from, and how to tell its caller what happens."""

    cwd: str
    environ: Mapping[str, str]
    repo: str | None = None
    env_file: dict[str, str] = {}  # the part of `environ` that came from --env-file
    notify: Callable[[Finding], None] = _ignore  # may be called from any thread
    progress: Callable[[str, int, int], None] = _ignore  # the task, how much is done, and of how much


class Request(Struct, frozen=True, kw_only=True):
    caller: Caller
    argv: tuple[str, ...]
    policy: str | None = None
    allow_hosts: tuple[str, ...] = ()
    review: bool = False
    user: str | None = None  # the caller's claim; the uid is the fact
    profile: str | None = None
    task: str | None = None
    parent: str | None = None
    labels: dict[str, str] = {}
    env_file: str | None = None
    bundle: str | None = None  # take the changes from this file, and run nothing
    workspace: WorkspaceChoice = "auto"
    isolation: IsolationChoice = "auto"
    streams: tuple[int, int, int] = (0, 1, 2)
    interrupts: Interrupts | None = None


def check_request(request: Request) -> None:
    """For what a program can pass, and a command line cannot."""
    caller = request.caller
    paths = (caller.cwd, caller.repo, request.policy, request.env_file)
    if any("\0" in text for text in (*request.argv, *paths, *caller.environ, *caller.environ.values()) if text):
        raise UsageError("an argument, path or variable holds a NUL character", "pass such data on stdin")
    for name, kind in (("workspace", WorkspaceChoice), ("isolation", IsolationChoice)):
        if (choice := getattr(request, name)) not in get_args(kind):
            raise UsageError(f"there is no {name} {choice!r}", f"choose from {', '.join(get_args(kind))}")


def counted(caller: Caller, task: str, items: Sequence[T]) -> Iterator[T]:
    """The items, telling the caller how far we are."""
    for done, item in enumerate(items):
        caller.progress(task, done, len(items))
        yield item
    caller.progress(task, len(items), len(items))
