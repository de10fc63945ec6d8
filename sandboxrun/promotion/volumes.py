"""Kubernetes' fsGroup, which gives a group access to all of a volume at each mount. That is nobody's edit."""

import os
import stat

from sandboxrun.fs.tree import Tree

_FOLDER_BITS, _FILE_BITS = stat.S_ISGID | 0o770, 0o660


def is_same_mode(tree: Tree, st_mode: int, recorded: int) -> bool:
    """Tell whether a mode has the recorded permissions, apart from those that fsGroup has added since."""
    return st_mode & 0o777 == recorded & 0o777 or is_widened(tree, st_mode, recorded)


def is_widened(tree: Tree, st_mode: int, recorded: int) -> bool:
    """Tell whether a mode is the recorded one plus the permissions that Kubernetes' fsGroup adds.

    That counts only if the tree's top folder has those permissions too, since fsGroup changes the whole volume.
    """
    granted = _FOLDER_BITS if stat.S_ISDIR(st_mode) else _FILE_BITS
    is_granted = st_mode & (granted | 0o777) == recorded & 0o777 | granted
    return is_granted and os.stat(tree.root).st_mode & _FOLDER_BITS == _FOLDER_BITS
