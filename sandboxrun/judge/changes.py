"""What a run did to the repository's paths."""

import os
import stat
from typing import Literal

from msgspec import Struct

from sandboxrun.judge.findings import Finding

Kind = Literal["file", "dir", "symlink", "special"]
Op = Literal["add", "modify", "delete"]
_KINDS: dict[int, Kind] = {stat.S_IFREG: "file", stat.S_IFDIR: "dir", stat.S_IFLNK: "symlink"}


class Entry(Struct, frozen=True, array_like=True, gc=False):
    """What is at a path."""

    kind: Kind
    mode: int  # the nine permission bits
    size: int = 0
    content: str = ""  # a link's target, or a file's SHA-256 once it has been read
    inode: int = 0
    ctime_ns: int = 0


class Change(Struct, frozen=True, array_like=True, gc=False):
    """One path. Every path inside an added, deleted or replaced folder has a Change of its own."""

    path: str
    before: Entry | None  # in the repository, when the run ended
    after: Entry | None
    stale: bool = False  # the repository changed here during the run, so `before` is not what the command saw

    @property
    def op(self) -> Op:
        return "delete" if self.after is None else "add" if self.before is None else "modify"

    @property
    def kind(self) -> Kind:
        entry = self.after or self.before
        return entry.kind if entry else "file"


def entry_of(status: os.stat_result, content: str = "") -> Entry:
    kind = _KINDS.get(stat.S_IFMT(status.st_mode), "special")
    size = status.st_size if kind == "file" else 0
    return Entry(kind, status.st_mode & 0o777, size, content, status.st_ino, status.st_ctime_ns)


def tree_order(change: Change) -> str:
    """A sort key that puts each folder directly before its content."""
    return change.path.replace("/", "\0")


class Touch(Struct, frozen=True, array_like=True):
    """A path that the run created, wrote, moved or deleted at some time, whatever is there now."""

    path: str
    is_dir: bool
    is_new: bool = False  # it was not there at the start
    moved_to: str | None = None  # where it last went; "" for a folder that was not watched


class ChangeSet(Struct, frozen=True):
    changes: tuple[Change, ...] = ()  # in tree order
    touches: tuple[Touch, ...] = ()
    findings: tuple[Finding, ...] = ()  # what the scan itself ran into
