"""Pointing HEAD at a branch durably. `git symbolic-ref` syncs nothing, so a power loss can leave HEAD empty."""

import os
import time

from sandboxrun.fs.tree import NEW_FILE, opened
from sandboxrun.linux.libc import write_all
from sandboxrun.repo.git import Checkout


def point_head(checkout: Checkout, branch: str, message: str) -> None:
    """Replace HEAD under git's lock on it, and add a reflog entry. The references must be stored as files."""
    head, reflog = f"{checkout.git_dir}/HEAD", f"{checkout.git_dir}/logs/HEAD"
    entry = _reflog_entry(checkout, branch, message) if os.path.exists(reflog) else b""
    with opened(lock := f"{head}.lock", NEW_FILE) as fd:
        try:
            write_all(fd, os.fsencode(f"ref: {branch}\n"))
            os.fchmod(fd, os.stat(head).st_mode & 0o777)
            os.fsync(fd)
            if entry:
                with opened(reflog, os.O_WRONLY | os.O_APPEND) as log:
                    write_all(log, entry)
            os.rename(lock, head)
        except OSError:
            os.unlink(lock)
            raise


def _reflog_entry(checkout: Checkout, branch: str, message: str) -> bytes:
    if not (new := checkout.resolve(branch)):
        return b""
    who = os.fsdecode(checkout.git("var", "GIT_COMMITTER_IDENT", codes=(0, 128))).strip()
    who = who or f"sandboxrun <> {int(time.time())} +0000"
    return os.fsencode(f"{checkout.resolve('HEAD') or '0' * len(new)} {new} {who}\t{message}\n")
