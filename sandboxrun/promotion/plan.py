"""Grouping changes into as few renames as possible, and staging their content so that only the renames are left."""

import os
import stat
from collections.abc import Container, Iterable, Mapping

from msgspec import Struct

from sandboxrun import log
from sandboxrun.errors import HostError
from sandboxrun.fs.durable import Barrier
from sandboxrun.fs.paths import join, parent_of
from sandboxrun.fs.tree import Tree, opened
from sandboxrun.judge.changes import Change, Entry
from sandboxrun.promotion.journal import STAGING, Journal, ModeChange, OpenTrees, Swap, stamp
from sandboxrun.promotion.modes import Owner, apply_metadata, inherited_owner, owner_bits, proc_path
from sandboxrun.promotion.swaps import clone, make_parents
from sandboxrun.secrets.files import STAGING_AREA

_TYPES = {"file": stat.S_IFREG, "dir": stat.S_IFDIR, "symlink": stat.S_IFLNK}


class Move(Struct, frozen=True, gc=False):
    """A path that one rename adds, removes or replaces, with all that is inside it."""

    path: str
    effects: list[Change]
    staging: str | None  # a staging folder in the repository, or None if the run's folder is on the same mount
    by_rmdir: bool = False


class Stager(Struct):
    """Stages the new content of each Move, and turns the Move into a Swap."""

    trees: OpenTrees
    journal: Journal
    found: Mapping[str, os.stat_result]  # the status of what each effect replaces
    barrier: Barrier
    keep_times: Container[str]  # all other paths get the present time, so that build tools see them as changed
    now: int
    swaps: list[Swap] = []
    modes: list[ModeChange] = []  # the true modes that would deny us access if they were set now
    _inherited_owners: dict[str, tuple[Owner, int]] = {}

    def add(self, move: Move) -> None:
        top, source = len(move.path), f"{self.journal.source}/{move.path}"
        old = {effect.path[top:]: stamp(self.found[effect.path]) for effect in move.effects if effect.before}
        if move.by_rmdir:
            self.swaps.append(Swap(move.path, old, {}, by_rmdir=True))
            return
        entries = {effect.path[top:]: effect.after for effect in move.effects if effect.after}
        staged = {member: self._check_source(source + member, entry) for member, entry in entries.items()}
        if staged and move.staging is None and self._can_move(source, staged):
            swap = Swap(move.path, old, {})
            tree, slot = self.trees.run, source
        else:
            swap = Swap(move.path, old, {}, f"{move.staging or STAGING}/{len(self.swaps)}", move.staging is not None)
            tree, slot = self.trees.slot(swap)
            make_parents(tree, slot, self.barrier)
            clone(self.trees.run, source, tree, slot, entries, self.barrier)
            staged = {member: os.lstat(proc_path(tree, slot + member)) for member in entries}
        for member, entry in entries.items():
            parent, name = tree.at(slot + member)
            if move.path + member not in self.keep_times:
                try:
                    os.utime(name, ns=(self.now, self.now), dir_fd=parent, follow_symlinks=False)
                except PermissionError:
                    log.debug(f"{move.path + member} keeps its time, since it is another user's")
            if not self.journal.undoing:  # an undo puts back the user's own files, with their metadata
                self._apply_metadata(move, member, proc_path(tree, slot + member), staged[member], entry)
            status = os.stat(name, dir_fd=parent, follow_symlinks=False)
            swap.new[member] = stamp(status)
            self._finish(tree, slot + member, move.path + member, status, entry)
        self.swaps.append(swap)

    def _check_source(self, path: str, entry: Entry) -> os.stat_result:
        run = self.trees.run
        status = run.stat(path)
        if entry.kind == "special" and self.journal.undoing and status:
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
        """Tell whether a rename would take only this content: no extra file in a folder, and no hard-linked file."""
        held = 1
        for member, status in staged.items():
            if stat.S_ISDIR(status.st_mode):
                held += len(self.trees.run.names(source + member))
            elif status.st_nlink > 1 and not self.journal.undoing:
                return False
        return held == len(staged)

    def _apply_metadata(self, move: Move, member: str, target: str, status: os.stat_result, entry: Entry) -> None:
        """Copy the metadata of the replaced file, or inherit it from the folder."""
        host = None if member else self.found.get(move.path)
        if host and stat.S_IFMT(host.st_mode) == stat.S_IFMT(status.st_mode):
            owner, replaced = (host.st_uid, host.st_gid), proc_path(self.trees.repo, move.path)
            apply_metadata(target, status, entry, owner, 0, replaced)
            return
        folder = parent_of(move.path)
        if folder not in self._inherited_owners:
            self._inherited_owners[folder] = inherited_owner(os.fstat(self.trees.repo.folder(folder)))
        owner, setgid = self._inherited_owners[folder]
        apply_metadata(target, status, entry, owner, setgid, None)

    def _finish(self, tree: Tree, slot: str, path: str, status: os.stat_result, entry: Entry) -> None:
        if entry.kind == "file":
            self.barrier.file(tree, slot)
        elif entry.kind == "dir":
            self.barrier.folder(tree, slot)
        else:
            self.barrier.parent(tree, slot)
            return
        if ~entry.mode & owner_bits(status.st_mode):
            now = stat.S_IMODE(status.st_mode)
            self.modes.append(ModeChange(path, status.st_ino, now, now & ~0o777 | entry.mode))


def plan_modes(effects: Iterable[Change], found: Mapping[str, os.stat_result]) -> list[ModeChange]:
    """Plan the mode changes of existing folders, which keep their setgid and sticky bits."""
    modes = []
    for effect in effects:
        if effect.after and _is_mode_change(effect):
            now = stat.S_IMODE(found[effect.path].st_mode)
            modes.append(ModeChange(effect.path, found[effect.path].st_ino, now, now & ~0o777 | effect.after.mode))
    return modes


def plan_moves(trees: OpenTrees, effects: Iterable[Change], transaction: str) -> list[Move]:
    """Group effects, given in tree order, into moves. A folder that is added or removed moves with its content."""
    moves: list[Move] = []
    staging_of_mount: dict[tuple[int, bytes], str | None] = {_mount(trees.run, ""): None}
    if os.access(trees.repo.root, os.W_OK):  # overlays hide this name from the start
        staging_of_mount.setdefault(_mount(trees.repo, ""), f"{STAGING_AREA}/{transaction}")
    staging_of_folder: dict[str, str | None] = {}
    inside = "/"
    for effect in effects:
        path, parent = effect.path, parent_of(effect.path)
        if path.startswith(inside):
            moves[-1].effects.append(effect)
        elif _is_mode_change(effect):
            continue
        else:
            if parent not in staging_of_folder:
                here = join(parent, f".sandboxrun-{transaction}")
                staging_of_folder[parent] = staging_of_mount.setdefault(_mount(trees.repo, parent), here)
            moves.append(Move(path, [effect], staging_of_folder[parent]))
            inside = f"{path}/"
        if effect.before and effect.before.kind == "dir" and _mount(trees.repo, parent) != _mount(trees.repo, path):
            raise HostError(f"{path!r} would be removed, but it is a mount point", "unmount it, then apply the run")
    return moves


def without_exchange(moves: Iterable[Move]) -> list[Move]:
    """Split each replacement into a removal and an addition, for filesystems that lack RENAME_EXCHANGE."""
    halves = []
    for move in moves:
        removed = [Change(e.path, e.before, None) for e in move.effects if e.before]
        added = [Change(e.path, None, e.after) for e in move.effects if e.after]
        halves += [Move(move.path, half, move.staging) for half in (removed, added) if half]
    return halves


def without_folder_renames(moves: Iterable[Move]) -> list[Move]:
    """Remove each folder entry by entry, for an overlay that cannot rename those of its lower layers."""
    steps = []
    for move in without_exchange(moves):
        if move.effects[0].before:
            steps += [Move(each.path, [each], move.staging, each.kind == "dir") for each in reversed(move.effects)]
        else:
            steps.append(move)
    return steps


def _is_mode_change(effect: Change) -> bool:
    return bool(effect.before and effect.after and effect.before.kind == effect.after.kind == "dir")


def _mount(tree: Tree, folder: str) -> tuple[int, bytes]:
    """Return the device and mount id. A rename needs both to match: bind mounts share one, subvolumes the other."""
    fd = tree.folder(folder)
    with opened(f"/proc/self/fdinfo/{fd}") as info:
        return os.fstat(fd).st_dev, os.read(info, 4096).partition(b"mnt_id:")[2].partition(b"\n")[0]
