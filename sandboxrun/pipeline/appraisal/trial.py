"""A check's command, in a sandbox of its own: no network, no keys, and nothing that it writes is kept."""

import os
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress

from msgspec.structs import replace

from sandboxrun.agents.profile import NO_AGENT
from sandboxrun.errors import SandboxrunError, explained
from sandboxrun.fs.mounts import Bind
from sandboxrun.fs.tree import remove
from sandboxrun.judge.changes import Change
from sandboxrun.judge.findings import Finding
from sandboxrun.pipeline.admission.admit import Grant
from sandboxrun.pipeline.confinement.furnish import furnish
from sandboxrun.pipeline.confinement.home import Home, fresh_home, home_inside
from sandboxrun.pipeline.confinement.latecomers import Latecomers
from sandboxrun.pipeline.confinement.launch import isolated, launch
from sandboxrun.pipeline.confinement.limits import Limits
from sandboxrun.pipeline.place import Place
from sandboxrun.pipeline.request import Caller, Request
from sandboxrun.pipeline.scene import Scene, open_scene
from sandboxrun.policy.builtin import looks_secret
from sandboxrun.policy.checks import Check
from sandboxrun.policy.rules import Rules
from sandboxrun.policy.units import parse_time
from sandboxrun.sandbox.plan import SandboxPlan
from sandboxrun.sandbox.supervisor import Supervisor
from sandboxrun.sandbox.toolchain import find_command
from sandboxrun.store.runs import Run, new_id
from sandboxrun.workspace.lay import lay_changes
from sandboxrun.workspace.space import Workspace

_PIPE_BYTES = 1 << 16
_TAIL_BYTES = 2000
_TAIL_LINES = 20


def try_command(
    check: Check, caller: Caller, place: Place, rules: Rules, scratch: str, files: str, changes: Sequence[Change]
) -> str | None:
    """Why it failed, if it did. `files` holds the content of `changes`; all else is made in `scratch`."""
    keys = rules.policy.secret_variables
    environ = {name: value for name, value in caller.environ.items() if name not in keys and not looks_secret(name)}
    caller, top = replace(caller, environ=environ), f"{scratch}/check-{new_id()}"
    run = Run(f"{top}/runs/0-{new_id()}")
    try:
        os.makedirs(run.folder, 0o700)
        command = find_command(check.run[0], environ, place.repo)
        grant = Grant(Request(caller=caller, argv=check.run), place, (), rules, NO_AGENT, place.repo, command)
        scene = open_scene(caller, run, place.repo, rules)
        return isolated(grant, scene, lambda scene: _confine(check, grant, scene, files, changes))
    except (SandboxrunError, OSError) as error:
        return f"it could not run: {explained(error).message}"
    finally:
        with suppress(OSError):
            remove(top)


def _confine(check: Check, grant: Grant, scene: Scene, files: str, changes: Sequence[Change]) -> str | None:
    tail = bytearray()
    stops: list[Finding] = []
    with ExitStack() as stack:
        nothing, reader, writer = os.memfd_create("empty"), *os.pipe()
        for fd in (nothing, reader, writer):
            stack.callback(os.close, fd)
        os.set_blocking(reader, False)
        home = Home(fresh_home(scene), home_inside(grant, scene, fresh_home(scene)))
        os.mkdir(home.folder, 0o700)

        def plan_for(workspace: Workspace) -> SandboxPlan:
            plan = SandboxPlan(check.run, grant.cwd, {}, (), (nothing, writer, writer), workspace.overlays)
            return furnish(plan, grant, scene, home, [Bind(workspace.view, grant.cwd, True), *workspace.mounts])

        def drain() -> None:
            with suppress(BlockingIOError):
                tail[:] = (tail + os.read(reader, _PIPE_BYTES))[-_TAIL_BYTES:]

        workspace, sandbox = launch(grant, scene, plan_for)
        stack.callback(sandbox.close)
        sandbox.listen()
        lay_changes(sandbox.view, files, changes)
        supervisor = Supervisor(sandbox, None)
        Latecomers(scene, workspace, sandbox.view, supervisor, stops.append)
        written = sandbox.plan.written_folders()
        stack.enter_context(closing(Limits(grant.policy, supervisor, sandbox.pid, written, stops.append)))
        supervisor.loop.on_readable(reader, drain)
        supervisor.loop.after(parse_time(check.timeout), lambda: supervisor.stop(gently=False))
        ending = supervisor.run()
        drain()
    if ending.cause == "limit":
        problem = stops[0].message if stops else f"it did not end within {check.timeout}"
    elif ending.exit_code:
        problem = f"it exited with {ending.exit_code}"
    else:
        return None
    output = "\n".join(tail.decode(errors="replace").strip().splitlines()[-_TAIL_LINES:])
    return f"{problem}: {output}" if output else problem
