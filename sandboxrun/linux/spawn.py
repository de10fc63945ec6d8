"""Starting a program in a session of its own. In some builds of Python, `os.posix_spawn` cannot do that."""

import ctypes
import os
import signal
from collections.abc import Iterable, Mapping, Sequence

from sandboxrun.linux import libc

POSIX_SPAWN_SETSIGDEF, POSIX_SPAWN_SETSID = 0x04, 0x80
_OPAQUE_BYTES = 1024  # more than any C library needs for the attributes or the actions

# The name of a posix_spawn_file_actions_add function without that prefix, and its arguments.
type Action = tuple[str | bytes | int, ...]


def spawn(argv: Sequence[str], environ: Mapping[str, str], actions: Iterable[Action]) -> int:
    """Start the program at the path `argv[0]`, and return its pid."""
    attributes, steps, signals = (ctypes.create_string_buffer(_OPAQUE_BYTES) for _ in range(3))
    pid = ctypes.c_int()
    libc.call("sigaddset", signals, int(signal.SIGPIPE))  # Python ignores it
    _check("posix_spawnattr_init", attributes)
    _check("posix_spawnattr_setsigdefault", attributes, signals)
    _check("posix_spawnattr_setflags", attributes, POSIX_SPAWN_SETSIGDEF | POSIX_SPAWN_SETSID)
    _check("posix_spawn_file_actions_init", steps)
    try:
        for name, *arguments in actions:
            _check(f"posix_spawn_file_actions_add{name!s}", steps, *arguments)
        variables = c_strings(f"{name}={value}" for name, value in environ.items())
        if code := libc.call(
            "posix_spawn", ctypes.byref(pid), os.fsencode(argv[0]), steps, attributes, c_strings(argv), variables
        ):
            raise OSError(code, os.strerror(code), argv[0])
    finally:
        libc.call("posix_spawn_file_actions_destroy", steps)
    return pid.value


def c_strings(texts: Iterable[str]) -> object:
    words = [*map(os.fsencode, texts)]
    if any(b"\0" in word for word in words):  # C would take that for the end
        raise ValueError("embedded null byte")
    return (ctypes.c_char_p * (len(words) + 1))(*words, None)


def _check(name: str, *arguments: object) -> None:
    if code := libc.call(name, *arguments):
        raise OSError(code, os.strerror(code))
