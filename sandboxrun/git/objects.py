"""Listing the objects of an object folder without starting git."""

import hashlib
import os
import re
from collections.abc import Iterator

from sandboxrun.fs.host import names_in

_IDS_PER_READ = 10_000


def loose_objects(store: str) -> list[str]:
    folders = (name for name in os.listdir(store) if len(name) == 2)
    ids = (folder + name for folder in folders for name in names_in(f"{store}/{folder}"))  # gc removes folders
    return [id_ for id_ in ids if re.fullmatch("[0-9a-f]{40,64}", id_)]


def pack_indexes(folder: str) -> list[str]:
    """List the indexes that have their pack. Like git, pass over one that a crash has left without it."""
    names = set(names_in(folder))
    return [f"{folder}/{name}" for name in sorted(names) if name.endswith(".idx") and f"{name[:-4]}.pack" in names]


def ids_in_pack(index: str, object_format: str) -> Iterator[str]:
    """Read the ids from a pack index. They follow 256 running counts, and in version 1 each follows an offset."""
    with open(index, "rb") as file:
        header, gap = (8, 0) if file.read(4) == b"\xfftOc" else (0, 4)
        file.seek(header + 1020)
        count, width = int.from_bytes(file.read(4), "big"), gap + hashlib.new(object_format).digest_size
        for start in range(0, count, _IDS_PER_READ):
            entries = file.read(width * min(count - start, _IDS_PER_READ)).hex(" ", -width).split()
            yield from [entry[2 * gap :] for entry in entries] if gap else entries
