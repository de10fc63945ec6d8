"""Group effects into as few renames as will do, and find a place on the right mount for each."""

import os
import stat
from collections.abc import Iterable, Mapping

from msgspec import Struct

from sandboxrun.errors import HostError
from sandboxrun.fs.tree import Tree
from sandboxrun.judge.changes import Change
from sandboxrun.promotion.journal import Mode, Places
from sandboxrun.promotion.site import parent_of


class Move(Struct, frozen=True, gc=False):
    """A path that one rename adds, removes or replaces, with all that is inside it."""

    path: str
    effects: list[Change]
    bay: str | None  # in the repository; none where the run's folder is on the same mount


def is_mode_change(effect: Change) -> bool:
    return bool(effect.before and effect.after and effect.before.kind == effect.after.kind == "dir")


def plan_modes(effects: Iterable[Change], found: Mapping[str, os.stat_result]) -> list[Mode]:
    """A folder keeps the setgid and sticky bits that it has."""
    modes = []
    for effect in effects:
        if effect.after and is_mode_change(effect):
            now = stat.S_IMODE(found[effect.path].st_mode)
            modes.append(Mode(effect.path, found[effect.path].st_ino, now, now & ~0o777 | effect.after.mode))
    return modes


def plan_moves(places: Places, effects: Iterable[Change], bay_name: str) -> list[Move]:
    """`effects` are in tree order."""
    moves: list[Move] = []
    bay_of_mount: dict[tuple[int, bytes], str | None] = {_mount(places.run, ""): None}
    bay_of_folder: dict[str, str | None] = {}
    inside = "/"
    for effect in effects:
        path, parent = effect.path, parent_of(effect.path)
        if path.startswith(inside):
            moves[-1].effects.append(effect)
        elif is_mode_change(effect):
            continue
        else:
            if parent not in bay_of_folder:
                here = f"{parent}/{bay_name}" if parent else bay_name
                bay_of_folder[parent] = bay_of_mount.setdefault(_mount(places.repo, parent), here)
            moves.append(Move(path, [effect], bay_of_folder[parent]))
            inside = f"{path}/"
        if effect.before and effect.before.kind == "dir" and _mount(places.repo, parent) != _mount(places.repo, path):
            raise HostError(f"{path!r} would be removed, but it is a mount point", "unmount it, then apply the run")
    return moves


def without_exchange(moves: Iterable[Move]) -> list[Move]:
    """Each replacement becomes a removal and then an addition."""
    halves = []
    for move in moves:
        halves.append(Move(move.path, [Change(e.path, e.before, None) for e in move.effects if e.before], move.bay))
        halves.append(Move(move.path, [Change(e.path, None, e.after) for e in move.effects if e.after], move.bay))
    return [half for half in halves if half.effects]


def _mount(tree: Tree, folder: str) -> tuple[int, bytes]:
    """A rename needs both to match: bind mounts share a device, and btrfs subvolumes a mount."""
    fd = tree.folder(folder)
    info = os.open(f"/proc/self/fdinfo/{fd}", os.O_RDONLY)
    try:
        return os.fstat(fd).st_dev, os.read(info, 4096).partition(b"mnt_id:")[2].partition(b"\n")[0]
    finally:
        os.close(info)
