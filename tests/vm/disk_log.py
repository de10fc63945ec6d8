"""What a disk may hold after a power cut, worked out from the log that QEMU's blklogwrites driver keeps of it."""

import os
import struct

from tests.vm.guest import call

SECTOR, BLOCK = 512, 4096
FLUSH = None  # an entry is this, or a write's offset and data


def logged_drive(disk, log):
    log.touch()
    return (
        f"driver=blklogwrites,file.driver=file,file.filename={disk},file.cache.no-flush=on,"
        f"log.driver=file,log.filename={log},log.cache.no-flush=on,log-super-update-interval=1"
    )


def read_entries(log):
    entries = []
    with open(log, "rb") as file:
        _, _, count = struct.unpack_from("<3Q", file.read(SECTOR))
        for _ in range(count):
            sector, length, flags = struct.unpack_from("<3Q", file.read(SECTOR))
            assert flags in (0, 1), "only writes and flushes are understood"
            entries.append(FLUSH if flags else (sector * SECTOR, file.read(length * SECTOR)))
    return entries


def write_remains(blank, entries, image, survives):
    """Replay all that was flushed. Of the writes since then, replay only the blocks for which `survives()` is true."""
    flushed = max(number for number, entry in enumerate(entries) if entry is FLUSH)
    call("cp", "--sparse=always", blank, image)
    with open(image, "r+b") as file:
        for number, entry in enumerate(entries):
            offset, data = entry or (0, b"")
            for at in range(0, len(data), BLOCK):
                if number < flushed or survives():
                    os.pwrite(file.fileno(), data[at : at + BLOCK], offset + at)
