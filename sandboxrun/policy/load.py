"""Finding policy files and reading them into layers."""

import hashlib
import os
import re
from collections.abc import Collection, Iterable, Mapping
from functools import lru_cache

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from sandboxrun.errors import PolicyError
from sandboxrun.policy.document import read_document, suggest
from sandboxrun.policy.grants import NO_GRANTS, UserGrants, load_grants, spelled_as_in, widen_layers
from sandboxrun.policy.keys import Layer
from sandboxrun.policy.schema import Policy, PolicyFile
from sandboxrun.repo.state import config_folder

_GENERATED_PREFIX = "/dev/null/"
_GRANTS = f"{_GENERATED_PREFIX}grants"  # this source is no layer, but widens those before it
MAX_FILE_BYTES = 1 << 20
_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
EMPTY_POLICY = b"version: 1"  # permits nothing, and leaves only the built-in rules
REPOSITORY_FILE = ".sandboxrun.yaml"


class Source(Struct, frozen=True):
    """A policy file as it was read. A run stores these, so that it can be judged again."""

    path: str
    data: bytes
    profile: str | None = None  # the layer is this section of the file, and not its top

    @property
    def is_generated(self) -> bool:
        return self.path.startswith(_GENERATED_PREFIX)

    @property
    def is_repository_file(self) -> bool:
        return self.path.endswith(f"/{REPOSITORY_FILE}")


def shipped_folder() -> str:
    """Return the folder of the built-in policies. It is inside the package in a wheel, and beside it in a checkout."""
    packaged = os.path.join(_PACKAGE, "policies")
    return packaged if os.path.isdir(packaged) else os.path.join(os.path.dirname(_PACKAGE), "policies")


def find_policy(name: str, cwd: str, environ: Mapping[str, str]) -> str:
    """Return a policy's path. A name without an extension is never sought in `cwd`, so no repository can shadow it."""
    is_file_name = name.endswith((".yaml", ".yml"))
    if "/" in name or (is_file_name and os.path.lexists(os.path.join(cwd, name))):
        return os.path.join(cwd, name)
    folders = [os.path.join(config_folder(environ), "policies"), shipped_folder()]
    for folder in folders:
        if os.path.lexists(path := os.path.join(folder, name if is_file_name else f"{name}.yaml")):
            return path
    known = sorted({file for folder in folders if os.path.isdir(folder) for file in os.listdir(folder)})
    raise PolicyError(f"no policy named {name}", f"give a path with a slash, or a name ({suggest(name, known)})")


def read_file(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise PolicyError(f"cannot read {path}: {error.strerror}", "check the path and its permissions") from None
    if len(data) > MAX_FILE_BYTES:
        raise PolicyError(f"{path} is larger than 1 MiB", "check that it is the file you meant")
    return data


def read_sources(
    name: str | None,
    cwd: str,
    environ: Mapping[str, str],
    repo: str | None = None,
    cache: str | None = None,
    grants: UserGrants = NO_GRANTS,
) -> tuple[Source, ...]:
    """Read a policy and those it extends, base first.

    With no name, read the default, the repository's stored grants with these added, and the repository's own file.
    """
    sources: list[Source] = []
    path: str | None = find_policy(name or "default", cwd, environ)
    while path:
        if any(os.path.realpath(path) == os.path.realpath(source.path) for source in sources):
            raise PolicyError(f"{sources[0].path}: extends: it leads back to {path}", "extend another file")
        sources.insert(0, Source(path, read_file(path)))
        base = PolicyFile([_file_layer(path, sources[0].data, cache)]).extends
        path = base and find_policy(base, os.path.dirname(path), environ)
    if name is None and repo:
        kept = load_grants(repo, environ)
        grants = replace(kept, mount=tuple(filter(os.path.exists, kept.mount))) | grants
        if os.path.lexists(own := f"{repo}/{REPOSITORY_FILE}"):
            sources.append(_repository_source(own, cache))
            grants = spelled_as_in(parse_policy(sources[-1:], cache), grants, environ)
        return with_grants(sources, grants)
    return tuple(sources)


def with_grants(sources: Iterable[Source], grants: UserGrants) -> tuple[Source, ...]:
    """Put these grants in place of any others, after the files of the default policy and before all that narrows it."""
    layers = [source for source in sources if source.path != _GRANTS]
    is_default = [not (each.profile or each.is_generated or each.is_repository_file) for each in layers]
    at = [*is_default, False].index(False)
    return (*layers[:at], *([Source(_GRANTS, msgspec.json.encode(grants))] if grants else ()), *layers[at:])


def grants_in(sources: Iterable[Source]) -> UserGrants:
    found = (msgspec.json.decode(source.data, type=UserGrants) for source in sources if source.path == _GRANTS)
    return next(found, NO_GRANTS)


def profile_names(source: Source, cache: str | None = None) -> Collection[str]:
    return () if source.is_generated else PolicyFile([_file_layer(source.path, source.data, cache)]).profiles or ()


def with_profile(sources: tuple[Source, ...], name: str, cache: str | None = None) -> tuple[Source, ...]:
    """Add the profile of this name from each file that has one, each as a further layer."""
    profiles = {source: profile_names(source, cache) for source in sources if not source.profile}
    layers = tuple(Source(source.path, source.data, name) for source in profiles if name in profiles[source])
    if not layers:
        known = sorted({known for sections in profiles.values() for known in sections})
        raise PolicyError(f"{os.path.basename(named_path(sources))} has no profile '{name}'", suggest(name, known))
    return sources + layers


def literal_layer(name: str, key: str, paths: Iterable[str]) -> Source:
    """Generate a layer that puts these paths in the forbidding list `key`.

    Characters that a pattern cannot hold literally become a wildcard, which errs on the safe side.
    """
    return generated_layer(name, key, ["/" + re.sub(r"(?:[][*?{}\\]|[^!-~])+", "*", path) for path in paths])


def generated_layer(name: str, key: str, value: object) -> Source:
    for part in reversed(key.split(".")):
        value = {part: value}
    return Source(f"{_GENERATED_PREFIX}{name}", msgspec.json.encode(value).replace(b"{", b'{"version": 1, ', 1))


def named_path(sources: tuple[Source, ...]) -> str:
    """Return the path of the policy file that the user chose."""
    files = [source for source in sources if not (source.profile or source.is_generated)]
    return next((file for file in reversed(files) if not file.is_repository_file), files[0]).path


def under_policy(sources: tuple[Source, ...], name: str, cwd: str, environ: Mapping[str, str]) -> tuple[Source, ...]:
    """Return a run's layers under a named policy. Naming its own reads that again, and keeps what narrowed it."""
    fresh, own = read_sources(name, cwd, environ), named_path(sources)
    if os.path.realpath(named_path(fresh)) != os.path.realpath(own):
        # What --env-file hid or `requires` froze stays so.
        return (*fresh, *(source for source in sources if source.is_generated and source.path != _GRANTS))
    first = last = max(at for at, source in enumerate(sources) if source.path == own and not source.profile)
    while first and PolicyFile([_file_layer(sources[first].path, sources[first].data)]).extends:
        first -= 1
    layers = [*sources[:first], *fresh]  # those of a parent run come first
    for source in sources[last + 1 :]:
        if source.profile:
            layers += with_profile((Source(source.path, read_file(source.path)),), source.profile)[1:]
        elif source.is_generated:
            layers.append(source)
        elif os.path.lexists(source.path):
            layers.append(_repository_source(source.path))
    return tuple(layers)


def read_layers(sources: Iterable[Source], cache: str | None = None) -> list[Layer]:
    layers: list[Layer] = []
    for source in sources:
        if source.path == _GRANTS:
            layers = widen_layers(layers, grants_in([source]))
        else:
            layers.append(_layer(source, cache))
    return layers


def parse_policy(sources: Iterable[Source], cache: str | None = None) -> Policy:
    """Combine the layers into a policy under which a command can run."""
    policy = Policy(read_layers(sources, cache))
    if not policy.audit.programs.value and policy.controls_programs:
        problem = f"{policy.audit.programs.source}: audit.programs: `commands` and `limits.commands` need that record"
        raise PolicyError(problem, "remove this line, or those keys")
    return policy


def fingerprint(sources: tuple[Source, ...]) -> str:
    return hashlib.sha256(repr([(source.data, source.profile) for source in sources]).encode()).hexdigest()


def _repository_source(path: str, cache: str | None = None) -> Source:
    """Read the repository's own policy. It comes with a clone, so it may refer to nothing on this machine."""
    if os.path.islink(path) or not os.path.isfile(path):
        raise PolicyError(f"{path} is not a plain file", "replace it with one, or name a policy with --policy")
    source = Source(path, read_file(path))
    for key, line in _file_layer(path, source.data, cache).lines.items():
        if re.fullmatch(r"(profiles\..*\.)?(extends|audit|recovery)", key):
            raise PolicyError(f"{REPOSITORY_FILE}:{line}: {key}: a repository's own file can only narrow", "remove it")
    return source


@lru_cache(32)
def _file_layer(path: str, data: bytes, cache: str | None = None) -> Layer:
    name = os.path.basename(path)
    return Layer(path, name, *read_document(data, name, PolicyFile, cache))


def _layer(source: Source, cache: str | None) -> Layer:
    file = _file_layer(source.path, source.data, cache)
    if not source.profile:
        return file
    prefix = f"profiles.{source.profile}."
    lines = {key.removeprefix(prefix): line for key, line in file.lines.items() if key.startswith(prefix)}
    return Layer(file.path, file.name, file.values["profiles"][source.profile], lines)
