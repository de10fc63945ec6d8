"""The repository as it would be after landing, and the faults that only show there."""

from collections.abc import Iterable, Iterator

from sandboxrun.judge.changes import Change, Entry
from sandboxrun.judge.findings import Finding
from sandboxrun.judge.paths import Paths
from sandboxrun.policy import builtin
from sandboxrun.policy.patterns import is_within

_MAX_LINKS = 41  # the kernel gives up at 40
_BARE_PARTS = ("/HEAD", "/objects", "/refs", "/commondir", "/config")


class Result:
    def __init__(self, paths: Paths, changes: Iterable[Change]) -> None:
        self._paths = paths
        self._after = {change.path: change.after for change in changes}

    def lookup(self, path: str) -> Entry | None:
        return self._after[path] if path in self._after else self._paths.facts.lookup(path)

    def faults(self) -> Iterator[Finding]:
        for path, entry in self._after.items():
            if entry and entry.kind == "symlink" and (fault := self._link_fault(path)):
                yield Finding("builtin.symlink", "refuse", f"a link to {entry.content}, {fault}", path)
            if entry and f"/{path}".endswith(_BARE_PARTS) and self._is_in_bare_repository(path):
                message = "part of a bare repository, whose configuration git would obey"
                yield Finding("builtin.held", "hold", message, path)

    def _link_fault(self, link: str) -> str | None:
        for path in self._visited(link):
            if path is None:
                return "which is outside the repository"
            standing = self._paths.standing(path, True)
            if standing.hidden or path in self._paths.facts.hidden:
                return "which is hidden"
            if standing.discard == "git" or self._paths.forbidden(path, True, standing):
                return "which may not be written"
        return None

    def _visited(self, link: str) -> Iterator[str | None]:
        """Each path that resolving the link passes through; None where it leaves the repository."""
        root = self._paths.facts.root
        here, pending, followed = link.split("/")[:-1], link.split("/")[-1:], 0
        while pending and followed < _MAX_LINKS:
            name = pending.pop()
            if name in ("", "."):
                continue
            here = here[:-1] if name == ".." and here else [*here, name]
            path = "/".join(here)
            if here == [".."] or builtin.is_too_deep(path):
                yield None
                return
            if followed:
                yield path
            entry = self.lookup(path)
            if entry and entry.kind == "symlink":
                followed += 1
                target, here = entry.content, here[:-1]
                if target.startswith("/"):
                    target, here = target.removeprefix(root) if is_within(target, root) else "..", []
                pending += reversed(target.split("/"))

    def _is_in_bare_repository(self, path: str) -> bool:
        prefix = path[: path.rfind("/") + 1]
        head, objects, refs, commondir = (self.lookup(prefix + part[1:]) for part in _BARE_PARTS[:4])
        is_bare = head and ((objects and refs) or commondir)
        return bool(is_bare) and not self._paths.rules.allow[0].spells_out(path, prefix.rstrip("/"))
