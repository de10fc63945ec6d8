"""Finding policy files and reading them into layers."""

import os
from collections.abc import Mapping

from msgspec import Struct

from sandboxrun.errors import PolicyError
from sandboxrun.policy.document import nearest, read_document
from sandboxrun.policy.layers import Layer, Policy
from sandboxrun.policy.schema import PolicyFile

MAX_FILE_BYTES = 1 << 20
_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))


class Source(Struct, frozen=True):
    """A policy file as it was read. A run stores these, so that it can be judged again."""

    path: str
    data: bytes


def config_folder(environ: Mapping[str, str]) -> str:
    return os.path.join(environ.get("XDG_CONFIG_HOME") or os.path.join(home_folder(environ), ".config"), "sandboxrun")


def home_folder(environ: Mapping[str, str]) -> str:
    return os.path.abspath(environ.get("HOME") or os.path.expanduser("~"))


def shipped_folder() -> str:
    """A wheel carries the policies in the package; a checkout has them beside it."""
    packaged = os.path.join(_PACKAGE, "policies")
    return packaged if os.path.isdir(packaged) else os.path.join(os.path.dirname(_PACKAGE), "policies")


def find_policy(name: str, cwd: str, environ: Mapping[str, str]) -> str:
    """A name with no ending is never looked up in `cwd`, so no repository can shadow it."""
    is_file_name = name.endswith((".yaml", ".yml"))
    if "/" in name or (is_file_name and os.path.lexists(os.path.join(cwd, name))):
        return os.path.join(cwd, name)
    folders = [os.path.join(config_folder(environ), "policies"), shipped_folder()]
    for folder in folders:
        if os.path.lexists(path := os.path.join(folder, name if is_file_name else f"{name}.yaml")):
            return path
    known = sorted({file for folder in folders if os.path.isdir(folder) for file in os.listdir(folder)})
    raise PolicyError(f"no policy named {name}", f"give a path with a slash, or a name ({nearest(name, known)})")


def read_file(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise PolicyError(f"cannot read {path}: {error.strerror}", "check the path and its permissions") from None
    if len(data) > MAX_FILE_BYTES:
        raise PolicyError(f"{path} is larger than 1 MiB", "check that it is the file you meant")
    return data


def read_sources(name: str | None, cwd: str, environ: Mapping[str, str]) -> tuple[Source, ...]:
    path = find_policy(name or "default", cwd, environ)
    return (Source(path, read_file(path)),)


def parse_policy(sources: tuple[Source, ...]) -> Policy:
    layers = []
    for source in sources:
        name = os.path.basename(source.path)
        layers.append(Layer(source.path, name, *read_document(source.data, name, PolicyFile)))
    return Policy(tuple(layers))
