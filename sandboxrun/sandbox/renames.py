"""Seeing a folder's rename coming."""

import os
from collections.abc import Callable
from contextlib import suppress

from sandboxrun.sandbox.listener import AT_CWD, Call

RENAME_CALLS = ("rename", "renameat", "renameat2")
_EXCHANGE = 2


def before_rename(call: Call, repo: str, prepare: Callable[[str], None]) -> None:
    """Calls `prepare` with the path in the repository of each folder that is to move. The path is only a claim."""
    words = call.arguments
    ends = [(AT_CWD, words[0])] if call.name == "rename" else [(words[0], words[1])]
    if call.name == "renameat2" and words[4] & _EXCHANGE:
        ends.append((words[2], words[3]))
    for end in ends:
        with suppress(OSError):  # no folder, or a fault that the call itself will report
            folder = call.locate(call.path(*end).rstrip("/"), os.O_DIRECTORY | os.O_NOFOLLOW)
            try:
                path = os.readlink(f"/proc/self/fd/{folder}")
            finally:
                os.close(folder)
            if path.startswith(repo + "/"):
                prepare(path[len(repo) + 1 :])
