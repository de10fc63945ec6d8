"""Grouping changes into as few renames as will do, and getting their content ready so that only renames are left."""

import os
import stat
from collections.abc import Iterable, Mapping

from msgspec import Struct

from sandboxrun.errors import HostError
from sandboxrun.fs.durable import Barrier
from sandboxrun.fs.paths import parent_of
from sandboxrun.fs.tree import Tree
from sandboxrun.judge.changes import Change, Entry
from sandboxrun.promotion.journal import STAGING, Journal, ModeChange, OpenTrees, Swap, stamp
from sandboxrun.promotion.modes import Owner, access, apply_metadata, handle, inherited_owner
from sandboxrun.promotion.swaps import clone, make_parents

_TYPES = {"file": stat.S_IFREG, "dir": stat.S_IFDIR, "symlink": stat.S_IFLNK}


class Move(Struct, frozen=True, gc=False):
    """A path that one rename adds, removes or replaces, with all that is inside it."""

    path: str
    effects: list[Change]
    staging: str | None  # in the repository; none where the run's folder is on the same mount


def is_mode_change(effect: Change) -> bool:
    return bool(effect.before and effect.after and effect.before.kind == effect.after.kind == "dir")


def plan_modes(effects: Iterable[Change], found: Mapping[str, os.stat_result]) -> list[ModeChange]:
    """A folder keeps the setgid and sticky bits that it has."""
    modes = []
    for effect in effects:
        if effect.after and is_mode_change(effect):
            now = stat.S_IMODE(found[effect.path].st_mode)
            modes.append(ModeChange(effect.path, found[effect.path].st_ino, now, now & ~0o777 | effect.after.mode))
    return modes


def plan_moves(trees: OpenTrees, effects: Iterable[Change], staging_name: str) -> list[Move]:
    """`effects` are in tree order."""
    moves: list[Move] = []
    staging_of_mount: dict[tuple[int, bytes], str | None] = {_mount(trees.run, ""): None}
    staging_of_folder: dict[str, str | None] = {}
    inside = "/"
    for effect in effects:
        path, parent = effect.path, parent_of(effect.path)
        if path.startswith(inside):
            moves[-1].effects.append(effect)
        elif is_mode_change(effect):
            continue
        else:
            if parent not in staging_of_folder:
                here = f"{parent}/{staging_name}" if parent else staging_name
                staging_of_folder[parent] = staging_of_mount.setdefault(_mount(trees.repo, parent), here)
            moves.append(Move(path, [effect], staging_of_folder[parent]))
            inside = f"{path}/"
        if effect.before and effect.before.kind == "dir" and _mount(trees.repo, parent) != _mount(trees.repo, path):
            raise HostError(f"{path!r} would be removed, but it is a mount point", "unmount it, then apply the run")
    return moves


def without_exchange(moves: Iterable[Move]) -> list[Move]:
    """Each replacement becomes a removal and then an addition."""
    halves = []
    for move in moves:
        halves.append(Move(move.path, [Change(e.path, e.before, None) for e in move.effects if e.before], move.staging))
        halves.append(Move(move.path, [Change(e.path, None, e.after) for e in move.effects if e.after], move.staging))
    return [half for half in halves if half.effects]


def _mount(tree: Tree, folder: str) -> tuple[int, bytes]:
    """A rename needs both to match: bind mounts share a device, and btrfs subvolumes a mount."""
    fd = tree.folder(folder)
    info = os.open(f"/proc/self/fdinfo/{fd}", os.O_RDONLY)
    try:
        return os.fstat(fd).st_dev, os.read(info, 4096).partition(b"mnt_id:")[2].partition(b"\n")[0]
    finally:
        os.close(info)


class Preparation:
    """Turns each Move into a Swap. `modes` gathers the true modes that would lock us out if they were set now."""

    def __init__(
        self, trees: OpenTrees, journal: Journal, found: Mapping[str, os.stat_result], barrier: Barrier
    ) -> None:
        self.swaps: list[Swap] = []
        self.modes: list[ModeChange] = []
        self._open_trees = trees
        self._journal = journal
        self._found = found
        self._barrier = barrier
        self._inherited_owners: dict[str, tuple[Owner, int]] = {}

    def add(self, move: Move) -> None:
        top, source = len(move.path), f"{self._journal.source}/{move.path}"
        old = {effect.path[top:]: stamp(self._found[effect.path]) for effect in move.effects if effect.before}
        entries = {effect.path[top:]: effect.after for effect in move.effects if effect.after}
        staged = {member: self._staged(source + member, entry) for member, entry in entries.items()}
        if staged and move.staging is None and self._can_move(source, staged):
            swap = Swap(move.path, old, {})
            tree, slot = self._open_trees.run, source
        else:
            swap = Swap(move.path, old, {}, f"{move.staging or STAGING}/{len(self.swaps)}", move.staging is not None)
            tree, slot = self._open_trees.slot(swap)
            make_parents(tree, slot, self._barrier)
            clone(self._open_trees.run, source, tree, slot, entries, self._barrier)
            staged = {member: os.lstat(handle(tree, slot + member)) for member in entries}
        for member, entry in entries.items():
            status = staged[member]
            if not self._journal.undoing:  # what an undo puts back is the host's own, and stays as it was
                status = self._apply_metadata(move, member, handle(tree, slot + member), status, entry)
            swap.new[member] = stamp(status)
            self._finish(tree, slot + member, move.path + member, status, entry)
        self.swaps.append(swap)

    def _staged(self, path: str, entry: Entry) -> os.stat_result:
        run = self._open_trees.run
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
                held += len(self._open_trees.run.names(source + member))
            elif status.st_nlink > 1 and not self._journal.undoing:
                return False
        return held == len(staged)

    def _apply_metadata(
        self, move: Move, member: str, target: str, status: os.stat_result, entry: Entry
    ) -> os.stat_result:
        host = None if member else self._found.get(move.path)
        if host and stat.S_IFMT(host.st_mode) == stat.S_IFMT(status.st_mode):
            owner, setgid, model = (host.st_uid, host.st_gid), 0, handle(self._open_trees.repo, move.path)
        else:
            (owner, setgid), model = self._inherited_owner(parent_of(move.path)), None
        return os.lstat(target) if apply_metadata(target, status, entry, owner, setgid, model) else status

    def _inherited_owner(self, folder: str) -> tuple[Owner, int]:
        if folder not in self._inherited_owners:
            self._inherited_owners[folder] = inherited_owner(os.fstat(self._open_trees.repo.folder(folder)))
        return self._inherited_owners[folder]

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
            self.modes.append(ModeChange(path, status.st_ino, now, now & ~0o777 | entry.mode))
