"""What the launcher is asked to run, and what it found."""

from __future__ import annotations  # or msgspec would load the lazy imports that fields are typed with

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager

from msgspec import Struct

from sandboxrun.judge.changes import ChangeSet
from sandboxrun.judge.findings import Finding
from sandboxrun.network.plan import Contact, NetworkPlan, Usage
from sandboxrun.repo.state import RunFolder
from sandboxrun.sandbox.backends import SandboxChoice
from sandboxrun.sandbox.home import Home, empty_home
from sandboxrun.sandbox.observers import Observers
from sandboxrun.sandbox.programs import Program
from sandboxrun.sandbox.supervisor import Ending
from sandboxrun.workspace.states import Patch
lazy from sandboxrun.workspace.warm import WarmCopy

type HomeOpener = Callable[[Mapping[str, str], RunFolder, Mapping[str, str]], AbstractContextManager[Home]]


class Job(Struct, frozen=True, kw_only=True):
    argv: tuple[str, ...]
    program: str  # the path of `argv[0]` on the host
    cwd: str
    environ: Mapping[str, str]  # our own variables, of which the policy lets some pass
    streams: tuple[int, int, int]
    choice: SandboxChoice
    open_home: HomeOpener = empty_home
    network: NetworkPlan | None = None
    findings: Sequence[Finding] = ()  # those of the run that this one goes on from
    publish: tuple[int, ...] | None = None  # the ports on which a server inside answers on the host's loopback
    pardoned: Collection[str] = ()  # the paths that it may touch in order to put them back
    patches: Sequence[Patch] = ()  # are applied to the workspace before the command starts
    timeout: float | None = None  # in seconds; the policy's own limit applies too
    is_throwaway: bool = False  # its writes are neither watched nor scanned
    is_check: bool = False  # it gets no git, and may start any program
    prepare_git: Callable[[], None] | None = None  # may alter the scratch .git folders before the command starts
    turn_port: int | None = None  # a port of the sandbox's loopback for the agent's hooks
    attend: Callable[[Observers], AbstractContextManager[object]] | None = None  # is entered while the command runs
    unreported_names: Collection[str] = ()  # changes to these files are not reported while the command runs


class Execution(Struct, kw_only=True):
    """What a command did."""

    ending: Ending = Ending()
    isolation: str | None = None
    workspace: str | None = None
    home: str | None = None  # the private home, on the host
    warm: WarmCopy | None = None  # the copy that it worked on, if the next run can use that
    change_set: ChangeSet = ChangeSet()
    warnings: tuple[Finding, ...] = ()  # the findings that stop a landing are in the change set
    programs: tuple[Program, ...] = ()
    contacts: tuple[Contact, ...] = ()
    usage: Usage = Usage()
    notes: tuple[str, ...] = ()
    failure: Exception | None = None  # one of our threads died, so the command was killed
