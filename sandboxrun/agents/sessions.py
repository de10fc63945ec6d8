"""Letting an agent that stores its conversations by working folder, as claude does, find them in another folder."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from sandboxrun import log

_LONGEST_NAME = 200


@contextmanager
def linked_sessions(folder: str, cwd: str, moved: str) -> Iterator[None]:
    """Show the conversations of `cwd` as those of `moved` too, for as long as the run lasts."""
    name, alias = _session_folder_name(cwd), f"{folder}/{_session_folder_name(moved)}"
    with suppress(FileExistsError):
        os.mkdir(f"{folder}/{name}", 0o700)
    with suppress(FileExistsError):
        os.symlink(name, alias)
    try:
        yield
    finally:
        with log.best_effort("remove the link to the conversations"):
            os.unlink(alias)


def _session_folder_name(path: str) -> str:
    """Name a path's folder as the agent does. A long name is cut, and ends in the path's Java-style hash in base 36."""
    units = memoryview(path.encode("utf-16-le", "surrogatepass")).cast("H")
    name = re.sub("[^A-Za-z0-9]", "-", "".join(map(chr, units)))
    if len(name) <= _LONGEST_NAME:
        return name
    number, digits = 0, ""
    for unit in units:
        number = (number * 31 + unit) % 2**32
    number = min(number, 2**32 - number)
    while number:
        number, digit = divmod(number, 36)
        digits = "0123456789abcdefghijklmnopqrstuvwxyz"[digit] + digits
    return f"{name[:_LONGEST_NAME]}-{digits}"
