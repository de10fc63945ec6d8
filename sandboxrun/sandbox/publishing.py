"""Letting the host reach the servers that the command starts."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from sandboxrun.sandbox.backends import Sandbox
from sandboxrun.sandbox.supervisor import Supervisor


@contextmanager
def published(ports: Sequence[int], sandbox: Sandbox, supervisor: Supervisor) -> Iterator[None]:
    yield
