"""The certificate authority that only sandboxes trust. It lives in the state folder, which none of them can read."""

import os
import time
from contextlib import suppress

from sandboxrun.fs.durable import locked
from sandboxrun.fs.host import names_in
from sandboxrun.fs.tree import remove
from sandboxrun.network.plan import CERTIFICATE, KEY
lazy from sandboxrun.network.certificates import make_authority

_LIFE_SECONDS = 390 * 86400  # some clients refuse a host's certificate that lasts longer
_MARGIN_SECONDS = 60 * 86400  # a run keeps the authority that it started with


def current_authority(state: str) -> str:
    """Return the folder of an authority that will last for a while. Each is named after the second at which it ends."""
    top = f"{state}/authorities"
    if folder := _usable(top):
        return folder
    os.makedirs(top, 0o700, exist_ok=True)
    with locked(top):
        if folder := _usable(top):
            return folder
        end = int(time.time()) + _LIFE_SECONDS
        for name in names_in(top):
            if not name.isdecimal() or not time.time() < int(name) < end:
                remove(f"{top}/{name}")
        os.mkdir(draft := f"{top}/draft", 0o700)
        make_authority(draft, end)
        os.rename(draft, f"{top}/{end}")
        return f"{top}/{end}"


def _usable(top: str) -> str | None:
    """Find the newest authority that is whole. One from the future was made while the clock was wrong."""
    for name in sorted(filter(str.isdecimal, names_in(top)), reverse=True):
        with suppress(FileNotFoundError):
            is_whole = all(os.stat(f"{top}/{name}/{file}").st_size for file in (CERTIFICATE, KEY))
            if is_whole and _MARGIN_SECONDS < int(name) - time.time() < _LIFE_SECONDS + 86400:
                return f"{top}/{name}"
    return None
