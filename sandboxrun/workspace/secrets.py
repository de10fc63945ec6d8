"""What the hidden env files define."""

import io
import os
from collections.abc import Iterator
from contextlib import suppress

from sandboxrun.fs.tree import Tree
from sandboxrun.workspace.survey import Survey

_MAX_BYTES = 1 << 20


def env_entries(data: bytes) -> Iterator[tuple[str, str]]:
    """Names and values, with nothing expanded. Lines that are neither are passed over."""
    from dotenv.parser import parse_stream

    for binding in parse_stream(io.StringIO(data.decode("utf-8-sig", "surrogateescape"))):
        if binding.key and binding.value is not None:
            yield binding.key, binding.value


def hidden_entries(survey: Survey) -> list[tuple[str, str, str]]:
    """Each as file, name and value."""
    entries = []
    with Tree(survey.repo) as repo:
        for path in survey.secrets:
            if "env" in path.rpartition("/")[2].lower() and "node_modules/" not in path:
                with suppress(OSError):
                    entries += [(path, *entry) for entry in env_entries(_read_through_link(repo, path))]
    return entries


def _read_through_link(repo: Tree, path: str) -> bytes:
    folder, name = os.path.split(os.path.realpath(f"{repo.root}/{path}"))
    with Tree(folder) as tree:
        return tree.read(name, _MAX_BYTES) or b""
