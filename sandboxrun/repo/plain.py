"""Git's tools for plain files, which no repository, setting or attribute can affect."""

import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from sandboxrun.repo.git import Git, write_files

_NO_SETTINGS = {"GIT_CONFIG_NOSYSTEM": "1", "GIT_CONFIG_GLOBAL": os.devnull}


@contextmanager
def plain_git(program: str, files: Mapping[str, bytes]) -> Iterator[Git]:
    """Yield a runner with no repository and no settings, in a temporary folder that holds only these files."""
    with tempfile.TemporaryDirectory(prefix="sandboxrun-") as folder:
        write_files(folder, files)
        yield Git(program, folder, f"{folder}/none", _NO_SETTINGS)  # naming a git folder stops the search for one
