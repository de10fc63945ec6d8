"""What is done about the system calls that the sandbox's listener hears."""

from functools import partial

from sandboxrun.sandbox.listener import Handler
from sandboxrun.sandbox.programs import EXEC_CALLS, Programs
from sandboxrun.sandbox.renames import RENAME_CALLS, before_rename
from sandboxrun.workspace.space import Workspace


def heard_calls(workspace: Workspace) -> tuple[str, ...]:
    return EXEC_CALLS + (RENAME_CALLS if workspace.kind == "overlay" else ())


def handlers(programs: Programs, view: int, repo: str) -> dict[str, Handler]:
    def prepare(folder: str) -> None:
        from sandboxrun.workspace.live import make_movable

        make_movable(view, repo, folder)

    on_rename: Handler = partial(before_rename, repo=repo, prepare=prepare)
    return dict.fromkeys(RENAME_CALLS, on_rename) | dict.fromkeys(EXEC_CALLS, programs.on_exec)
