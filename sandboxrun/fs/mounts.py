"""Mounts as values: what the sandbox shows at a path."""

from msgspec import Struct


class Bind(Struct, frozen=True):
    source: str
    target: str
    writable: bool = False


class Link(Struct, frozen=True):
    source: str  # the link's text
    target: str


class Scratch(Struct, frozen=True):
    """An empty, private folder that vanishes with the run."""

    target: str


class Text(Struct, frozen=True):
    content: bytes
    target: str


class Overlay(Struct, frozen=True):
    """Mounted on a host path, in a namespace of the run's own, for a Bind to show."""

    lower: tuple[str, ...]  # the topmost first
    upper: str
    work: str
    target: str


Mount = Bind | Link | Scratch | Text
