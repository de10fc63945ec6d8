"""What the judge is told about the repository."""

from collections.abc import Callable, Collection, Container

from msgspec import Struct

from sandboxrun.judge.changes import Entry


def _nothing(path: str) -> None:
    return None


class Facts(Struct, frozen=True):
    root: str = "/repository"  # where it lives, to place absolute links
    lookup: Callable[[str], Entry | None] = _nothing  # what it has at a path
    hidden: Collection[str] = frozenset()  # kept from the command, whether for name, content or link
    virtualenvs: frozenset[str] = frozenset()
    ignored: Collection[str] = frozenset()
    tracked: Container[str] = frozenset()
    host_runs: frozenset[str] = frozenset()  # such as core.hooksPath, or the target of a linked .claude
    fetched: frozenset[str] = frozenset()  # discarded paths that a person has asked for
    policy_files: frozenset[str] = frozenset()
