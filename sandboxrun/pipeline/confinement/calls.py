"""What is done about the system calls that the sandbox's listener hears."""

from collections.abc import Callable
from functools import partial
from itertools import count

from sandboxrun.judge.findings import Finding
from sandboxrun.policy.layers import Policy
from sandboxrun.policy.schema import Commands
from sandboxrun.sandbox.listener import Handler
from sandboxrun.sandbox.programs import EXEC_CALLS, Gate, Programs
from sandboxrun.sandbox.renames import RENAME_CALLS, before_rename
from sandboxrun.sandbox.supervisor import Supervisor
from sandboxrun.workspace.space import Workspace

_MAX_TOLD = 100


def heard_calls(workspace: Workspace) -> tuple[str, ...]:
    return EXEC_CALLS + (RENAME_CALLS if workspace.kind == "overlay" else ())


def handlers(programs: Programs, view: int, repo: str) -> dict[str, Handler]:
    def prepare(folder: str) -> None:
        from sandboxrun.workspace.live import make_movable

        make_movable(view, repo, folder)

    on_rename: Handler = partial(before_rename, repo=repo, prepare=prepare)
    return dict.fromkeys(RENAME_CALLS, on_rename) | dict.fromkeys(EXEC_CALLS, programs.on_exec)


def command_gate(policy: Policy, supervisor: Supervisor, found: Callable[[Finding], None]) -> Gate | None:
    """None where the policy says nothing of programs. The gate is called on the listener's thread."""
    limit = policy.lowest("limits.commands")
    if not limit and all(layer.settings.commands == Commands() for layer in policy.layers):
        return None
    from sandboxrun.judge.commands import judge_command

    numbers = count()
    told: set[Finding] = set()

    def gate(path: str, argv: tuple[str, ...], is_implied: bool) -> bool:
        finding = judge_command(policy, path, argv, is_wrapped=is_implied)
        if limit and not finding and next(numbers) > limit.value:
            finding = Finding(limit.key, "hold", f"stopped at the limit of {limit.text}", None, limit.source)
            supervisor.stop(gently=False)
        if finding and finding not in told and len(told) < _MAX_TOLD:
            told.add(finding)
            found(finding)
        return finding is None

    return gate
