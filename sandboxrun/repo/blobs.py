"""Blobs by their ids, without running any filter."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import batched

from sandboxrun import log
from sandboxrun.fs.paths import join, parent_of, relative_to
from sandboxrun.repo.git import LITERAL_PATHS, Checkout, GitError, fields, nearest_checkout

_PATHS_PER_CALL = 500


def blob_id(digits: int, content: bytes) -> str:
    """Return the id of a blob, in a repository whose ids have this many digits."""
    return streamed_blob_id("sha1" if digits == 40 else "sha256", len(content), [content])


def streamed_blob_id(object_format: str, size: int, chunks: Iterable[bytes]) -> str:
    digest = hashlib.new(object_format, b"blob %d\0" % size)
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()


def committed_blobs(checkouts: Sequence[Checkout], paths: Iterable[str]) -> dict[str, str]:
    """Return the id that HEAD has for each file at or below these paths of the repository."""
    asked = defaultdict(list)
    for path in paths:
        if checkout := nearest_checkout(checkouts, parent_of(path)):
            asked[checkout].append(relative_to(path, checkout.path))
    blobs = {}
    for checkout, own in asked.items():
        for batch in batched(own, _PATHS_PER_CALL, strict=False):
            with log.best_effort("list the files of HEAD", GitError):  # a new repository has none
                arguments = ("ls-tree", "-r", "-z", "HEAD", "--", *batch)
                for row in fields(checkout.git(*arguments, variables=LITERAL_PATHS)):
                    details, _, path = row.partition("\t")
                    blobs[join(checkout.path, path)] = details.split()[2]
    return blobs
