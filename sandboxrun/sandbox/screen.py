"""The state that a program's output leaves a terminal in."""

import re

_MODE = re.compile(rb"\x1b\[\?([\d;]{1,40})([hl])|\x1b\[([<>])\d*u")
_QUESTION = re.compile(rb"\x05|\x1b[\]PZ_]|(?:\x1b\[|\xc2\x9b)[ -?]*[cnpqtuwxy|]")
_SCREENS = {b"47", b"1047", b"1049"}
# Private modes that a shell does not expect, each with the letter that ends it: cursor, wrap, mouse, focus, paste.
_RESETS = dict.fromkeys((*_SCREENS, *b"1 9 1000 1002 1003 1004 1005 1006 1015 2004 2026".split()), b"l")
_RESETS |= {b"25": b"h", b"7": b"h"}


class ScreenState:
    """What the command's output has done to the user's terminal."""

    def __init__(self) -> None:
        self.changed: set[bytes] = set()
        self.keyboards = 0
        self.has_asked = self.has_escaped = False
        self._tail = b""

    def read(self, data: bytes) -> None:
        data, known = self._tail + data, len(self._tail)
        self._tail = data[-48:]
        self.has_escaped = self.has_escaped or b"\x1b" in data
        self.has_asked = self.has_asked or _QUESTION.search(data) is not None
        for found in _MODE.finditer(data):
            if found[3] and found.end() > known:
                self.keyboards = max(self.keyboards + (1 if found[3] == b">" else -1), 0)
            for mode in _RESETS.keys() & (found[1] or b"").split(b";"):
                (self.changed.discard if found[2] == _RESETS[mode] else self.changed.add)(mode)

    @property
    def is_full_screen(self) -> bool:
        return bool(self.changed & _SCREENS)

    def reset(self) -> bytes:
        modes = b"".join(b"\x1b[?%s%s" % (mode, _RESETS[mode]) for mode in sorted(self.changed))
        return b"\x1b[<u" * min(self.keyboards, 16) + modes + b"\x1b[0m" * self.has_escaped
