"""What to make of an agent's run once it has ended."""

from collections.abc import Sequence
from contextlib import suppress

from msgspec.structs import replace

from sandboxrun.agents.access import needs_no_model
from sandboxrun.agents.profile import NO_AGENT, Agent
from sandboxrun.fs.paths import name_of
from sandboxrun.fs.tree import Tree
from sandboxrun.judge.changes import Change, ChangeSet

_MAX_BYTES = 1 << 20


def unchanged_notes(agent: Agent, argv: Sequence[str]) -> tuple[str, ...]:
    """For a run that changed nothing: agents exit 0 even when they were not let write."""
    if agent is NO_AGENT or needs_no_model(argv):
        return ()
    return (f"{agent.name} changed nothing: {agent.profile.unchanged_hint}",)


def without_agent_inserts(agent: Agent, change_set: ChangeSet, repo: str, files: str) -> ChangeSet:
    """Leave out each file whose whole change is text that the agent adds unasked. `files` holds what the run wrote."""
    inserts = agent.profile.inserts
    if not inserts:
        return change_set
    with Tree(repo) as before, Tree(files) as after:
        dropped = {
            change.path
            for change in change_set.changes
            if (text := inserts.get(name_of(change.path))) and _only_adds(change, text, before, after)
        }
    return replace(
        change_set,
        changes=tuple(change for change in change_set.changes if change.path not in dropped),
        touches=tuple(touch for touch in change_set.touches if touch.path not in dropped),
    )


def _only_adds(change: Change, text: str, before: Tree, after: Tree) -> bool:
    if change.before and change.after and change.before.mode == change.after.mode:
        with suppress(OSError):
            old, new = before.read(change.path, _MAX_BYTES), after.read(change.path, _MAX_BYTES)
            if old is not None and new is not None and text.encode() in new:
                return new.replace(text.encode(), b"", 1).lstrip() == old.lstrip()
    return False
