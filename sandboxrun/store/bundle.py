"""A run's changes as a tar archive: manifest.json, each file's new content as files/NUMBER, then commits.

A bundle that we read may be hostile. No name in the archive is ever used as a path, and the manifest is checked.
"""

import io
import json
import os
import tarfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import IO, Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from sandboxrun.errors import UsageError
from sandboxrun.fs import stored
from sandboxrun.fs.paths import ancestors
from sandboxrun.fs.tree import CHUNK
from sandboxrun.judge import builtin

VERSION = 1
_MAX_BYTES = 4 << 30
_MAX_MANIFEST_BYTES = 64 << 20
_MANIFEST = "manifest.json"


class BundleEntry(Struct, frozen=True, array_like=True, gc=False):
    kind: Literal["file", "dir", "symlink"]
    mode: Annotated[int, Meta(ge=0, le=0o777)]
    content: str  # a file's SHA-256, or a link's target


class BundleItem(Struct, frozen=True, array_like=True, gc=False):
    path: str
    before: BundleEntry | None
    after: BundleEntry | None


class BundleCommits(Struct, frozen=True):
    """What a run did with git in one checkout."""

    checkout: str
    start: str | None  # the commit on which the run began
    heads: tuple[str, str]  # the first and the last HEAD, each a branch's full name or a commit's id
    refs: dict[str, str]  # the id of each branch and tag that was made or moved
    lfs: tuple[Annotated[str, Meta(pattern="^[0-9a-f]{64}$")], ...] = ()  # the new LFS objects


class Manifest(Struct, frozen=True):
    version: int
    run: str
    argv: tuple[str, ...]
    items: tuple[BundleItem, ...]  # parents first
    commits: tuple[BundleCommits, ...] = ()


class BundleReader:
    """A reader of plain tar headers, in the order that `write` uses. It refuses long names, holes and compression."""

    def __init__(self, file: IO[bytes], name: str) -> None:
        self._file, self._name, self._size = file, name, 0
        with self._explaining_errors():
            document = json.loads(b"".join(self._read_member(_MANIFEST, _MAX_MANIFEST_BYTES)))
            version = document.get("version") if isinstance(document, dict) else None
            if isinstance(version, int) and version > VERSION:
                raise UsageError(f"{name} was written by a later sandboxrun", "upgrade sandboxrun to import it")
            self.manifest = msgspec.convert(document, Manifest)
            _check(self.manifest)

    def contents(self) -> Iterator[tuple[BundleItem, Iterator[bytes]]]:
        """Yield each new file with its bytes, which must be read before the next file is asked for."""
        for number, item in _with_content(self.manifest.items):
            yield item, self.read_content(f"files/{number}")

    def read_content(self, name: str) -> Iterator[bytes]:
        with self._explaining_errors():
            yield from self._read_member(name, _MAX_BYTES)

    def _read_member(self, name: str, limit: int) -> Iterator[bytes]:
        member = tarfile.TarInfo.frombuf(self._file.read(tarfile.BLOCKSIZE), "utf-8", "replace")
        if member.name != name or member.type != tarfile.REGTYPE:
            raise ValueError(f"{name} is not where it belongs")
        self._size += member.size + tarfile.BLOCKSIZE
        if not 0 <= member.size <= limit or self._size > _MAX_BYTES:
            raise ValueError(f"{name} is past the limit on size")
        for start in range(0, member.size, CHUNK):
            wanted = min(CHUNK, member.size - start)
            chunk = self._file.read(wanted)
            if len(chunk) < wanted:
                raise ValueError("it is cut short")
            yield chunk
        self._file.read(-member.size % tarfile.BLOCKSIZE)

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except (tarfile.TarError, ValueError, RecursionError, IndexError) as error:
            problem = f"{self._name} is not a usable bundle: {str(error)[:200]}"
            raise UsageError(problem, "pass the file that `sandboxrun export` wrote, unchanged and unzipped") from None


def write(
    output: IO[bytes], manifest: Manifest, open_content: Callable[[BundleItem], int], more: Mapping[str, str]
) -> None:
    """Write a bundle. `more` has the path of the content of each member that follows the files."""
    text = stored.to_json(manifest).encode()
    files: Iterable[tuple[str, int | str]] = (
        (f"files/{number}", open_content(item)) for number, item in _with_content(manifest.items)
    )
    with tarfile.open(fileobj=output, mode="w|", format=tarfile.USTAR_FORMAT) as archive:
        archive.addfile(_member(_MANIFEST, len(text)), io.BytesIO(text))
        for name, source in chain(files, more.items()):
            with open(source, "rb") as content:
                size = os.fstat(content.fileno()).st_size
                if archive.offset + size > _MAX_BYTES - tarfile.RECORDSIZE or len(text) > _MAX_MANIFEST_BYTES:
                    raise UsageError("this run is too large for a bundle, which holds 4 GiB", "apply it here instead")
                archive.addfile(_member(name, size), content)


def _member(name: str, size: int) -> tarfile.TarInfo:
    member = tarfile.TarInfo(name)
    member.size = size
    return member


def _with_content(items: Sequence[BundleItem]) -> Iterator[tuple[int, BundleItem]]:
    return ((number, item) for number, item in enumerate(items) if item.after and item.after.kind == "file")


def _check(manifest: Manifest) -> None:
    """Raise ValueError unless the items describe one tree inside the repository."""
    if manifest.version != VERSION:
        raise ValueError("its version is unknown")
    os.fsencode("".join((manifest.run, *manifest.argv)))  # raises for text that cannot be encoded
    seen: dict[str, BundleItem] = {}
    folders: set[str] = set()  # the ancestors of the items so far
    for item in manifest.items:
        path, names = item.path, item.path.split("/")
        is_plain = os.fsdecode(os.fsencode(path)) == path and "\0" not in path and {"", ".", ".."}.isdisjoint(names)
        if not is_plain or builtin.is_too_deep(path) or max(len(os.fsencode(name)) for name in names) > 255:
            raise ValueError(f"{path!r} is not a path inside a repository")
        if path in seen or path in folders or not (item.before or item.after):
            raise ValueError(f"{path!r} is repeated, empty or out of order")
        target = item.after.content if item.after and item.after.kind == "symlink" else "none"
        if "\0" in target or not 0 < len(os.fsencode(target)) < 4096:
            raise ValueError(f"{path!r} is a link with no usable target")
        for folder in ancestors(path):
            folders.add(folder)
            above = seen.get(folder)
            if item.after and above and not (above.after and above.after.kind == "dir"):
                raise ValueError(f"{path!r} lies in something that is no folder")
        seen[path] = item
