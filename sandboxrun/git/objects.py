"""Listing the objects of an object folder without starting git."""

import os
import re

from sandboxrun.fs.host import names_in


def loose_objects(store: str) -> list[str]:
    folders = (name for name in os.listdir(store) if len(name) == 2)
    ids = (folder + name for folder in folders for name in os.listdir(f"{store}/{folder}"))
    return [id_ for id_ in ids if re.fullmatch("[0-9a-f]{40,64}", id_)]


def pack_indexes(folder: str) -> list[str]:
    """List the indexes that have their pack. Like git, pass over one that a crash has left without it."""
    names = set(names_in(folder))
    return [f"{folder}/{name}" for name in sorted(names) if name.endswith(".idx") and f"{name[:-4]}.pack" in names]


def ids_in_pack(index: str, width: int) -> list[str]:
    """Read the ids from a pack index. They follow 256 running counts, and in version 1 each follows an offset."""
    with open(index, "rb") as file:
        data = file.read()
    header, gap = (8, 0) if data.startswith(b"\xfftOc") else (0, 4)
    count = int.from_bytes(data[header + 1020 : header + 1024], "big")
    start = header + 1024 + gap
    return [data[at : at + width].hex() for at in range(start, start + count * (width + gap), width + gap)]
