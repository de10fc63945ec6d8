"""A YAML file as a plain tree. Loading the parser costs more than reading a policy, so trees can be kept."""

import marshal
import os
import zlib
from contextlib import suppress
from typing import Any, NamedTuple

from sandboxrun.fs import durable

_FORMAT = 1


class Node(NamedTuple):
    shape: str  # scalar, sequence or mapping
    tag: str
    line: int
    is_quoted: bool
    value: Any  # text, a list of nodes, or a list of pairs of nodes


def read_tree(data: bytes, name: str, cache: str | None) -> Node:
    """A kept tree is used only for the very same bytes, and holds no conclusion: all is checked again from it."""
    path = f"{cache}/{zlib.crc32(data):08x}"
    if cache:
        with suppress(OSError, EOFError, ValueError, TypeError), open(path, "rb") as file:
            key, plain = marshal.loads(file.read())
            if key == (_FORMAT, data):
                return _node(plain)
    from sandboxrun.policy.parsing import parse

    plain = parse(data, name)
    if cache:
        with suppress(OSError):
            os.makedirs(cache, 0o700, exist_ok=True)
            durable.replace(path, marshal.dumps(((_FORMAT, data), plain)), sync=False)
    return _node(plain)


def _node(plain: tuple[Any, ...]) -> Node:
    node = Node(*plain)
    if node.shape == "mapping":
        return node._replace(value=[(_node(key), _node(value)) for key, value in node.value])
    return node._replace(value=[*map(_node, node.value)]) if node.shape == "sequence" else node
