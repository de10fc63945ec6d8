"""Get new content ready in its slot, complete and durable, so that only renames are left to do."""

import os
import stat
from collections.abc import Mapping

from sandboxrun.errors import HostError
from sandboxrun.fs.durable import Barrier
from sandboxrun.fs.tree import Tree
from sandboxrun.judge.changes import Entry
from sandboxrun.promotion import carry, metadata
from sandboxrun.promotion.journal import Journal, Mode, Places, Swap
from sandboxrun.promotion.modes import access
from sandboxrun.promotion.plan import Move
from sandboxrun.promotion.site import BAY, parent_of
from sandboxrun.promotion.stamps import stamp

_TYPES = {"file": stat.S_IFREG, "dir": stat.S_IFDIR, "symlink": stat.S_IFLNK}


class Preparation:
    """Turns each Move into a Swap. `modes` gathers the true modes that would lock us out if they were set now."""

    def __init__(self, places: Places, journal: Journal, found: Mapping[str, os.stat_result], barrier: Barrier) -> None:
        self.swaps: list[Swap] = []
        self.modes: list[Mode] = []
        self._places = places
        self._journal = journal
        self._found = found
        self._barrier = barrier
        self._heritages: dict[str, tuple[metadata.Owner, int]] = {}

    def add(self, move: Move) -> None:
        top, source = len(move.path), f"{self._journal.source}/{move.path}"
        old = {effect.path[top:]: stamp(self._found[effect.path]) for effect in move.effects if effect.before}
        entries = {effect.path[top:]: effect.after for effect in move.effects if effect.after}
        staged = {member: self._staged(source + member, entry) for member, entry in entries.items()}
        if staged and move.bay is None and self._can_move(source, staged):
            swap = Swap(move.path, old, {})
            tree, slot = self._places.run, source
        else:
            swap = Swap(move.path, old, {}, f"{move.bay or BAY}/{len(self.swaps)}", move.bay is not None)
            tree, slot = self._places.slot(swap)
            carry.make_parents(tree, slot, self._barrier)
            carry.clone(self._places.run, source, tree, slot, entries, self._barrier)
            staged = {member: os.lstat(metadata.handle(tree, slot + member)) for member in entries}
        for member, entry in entries.items():
            status = staged[member]
            if not self._journal.undoing:  # what an undo puts back is the host's own, and stays as it was
                status = self._dress(move, member, metadata.handle(tree, slot + member), status, entry)
            swap.new[member] = stamp(status)
            self._finish(tree, slot + member, move.path + member, status, entry)
        self.swaps.append(swap)

    def _staged(self, path: str, entry: Entry) -> os.stat_result:
        run = self._places.run
        status = run.stat(path)
        if entry.kind == "special" and self._journal.undoing and status:
            return status
        if (
            status is None
            or stat.S_IFMT(status.st_mode) != _TYPES.get(entry.kind)
            or (entry.kind == "file" and status.st_size != entry.size)
            or (entry.kind == "symlink" and run.readlink(path) != entry.content)
        ):
            raise HostError(f"{path!r} in {run.root} is missing or was altered", "leave that path out, or run again")
        return status

    def _can_move(self, source: str, staged: Mapping[str, os.stat_result]) -> bool:
        """Not if anything would come along that must stay behind: a stray in a folder, or a link to a staged file."""
        held = 1
        for member, status in staged.items():
            if stat.S_ISDIR(status.st_mode):
                held += len(self._places.run.names(source + member))
            elif status.st_nlink > 1 and not self._journal.undoing:
                return False
        return held == len(staged)

    def _dress(self, move: Move, member: str, target: str, status: os.stat_result, entry: Entry) -> os.stat_result:
        host = None if member else self._found.get(move.path)
        if host and stat.S_IFMT(host.st_mode) == stat.S_IFMT(status.st_mode):
            owner, setgid, model = (host.st_uid, host.st_gid), 0, metadata.handle(self._places.repo, move.path)
        else:
            (owner, setgid), model = self._heritage(parent_of(move.path)), None
        return os.lstat(target) if metadata.dress(target, status, entry, owner, setgid, model) else status

    def _heritage(self, folder: str) -> tuple[metadata.Owner, int]:
        if folder not in self._heritages:
            self._heritages[folder] = metadata.heritage(os.fstat(self._places.repo.folder(folder)))
        return self._heritages[folder]

    def _finish(self, tree: Tree, slot: str, path: str, status: os.stat_result, entry: Entry) -> None:
        if entry.kind == "file":
            self._barrier.file(tree, slot)
        elif entry.kind == "dir":
            self._barrier.folder(tree, slot)
        else:
            self._barrier.parent(tree, slot)
            return
        if ~entry.mode & access(entry.kind == "dir"):
            now = stat.S_IMODE(status.st_mode)
            self.modes.append(Mode(path, status.st_ino, now, now & ~0o777 | entry.mode))
