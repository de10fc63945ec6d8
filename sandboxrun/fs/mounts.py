"""Mounts as values: what the sandbox shows at a path."""

import re
from collections.abc import Mapping

from msgspec import Struct


class Bind(Struct, frozen=True, tag=True):
    source: str
    target: str
    writable: bool = False


class Link(Struct, frozen=True, tag=True):
    source: str  # the link's text
    target: str


class Scratch(Struct, frozen=True, tag=True):
    """An empty, private folder that vanishes with the run."""

    target: str


class Text(Struct, frozen=True, tag=True):
    content: bytes
    target: str


class Overlay(Struct, frozen=True):
    """Mounted on a host path, in a namespace of the run's own, for a Bind to show."""

    lower: tuple[str, ...]  # the topmost first
    upper: str
    work: str
    target: str


Mount = Bind | Link | Scratch | Text

OWN = "/run/sandboxrun"  # inside, holds all that we add


def relocated(text: str, moves: Mapping[str, str]) -> str:
    """With each path in it moved from below a key to below its value."""
    if not any(old in text for old in moves):
        return text
    olds = "|".join(map(re.escape, sorted(moves, key=len, reverse=True)))
    return re.sub(rf"(?:(?<![\w./-])|(?<=://))(?:{olds})(?![\w.-])", lambda found: moves[found[0]], text)
