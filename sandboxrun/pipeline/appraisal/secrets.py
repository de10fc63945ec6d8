"""Keeping secrets out of what lands, and out of all that is shown or recorded."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any, TypeVar, cast

from msgspec import Struct, json
from msgspec.structs import replace

from sandboxrun.agents.profile import load_agent, profile_files
from sandboxrun.errors import PolicyError, UsageError
from sandboxrun.fs.tree import CHUNK, Tree
from sandboxrun.judge.changes import Change, Entry
from sandboxrun.judge.content import Piece, judge_content, pieces, whole
from sandboxrun.judge.credentials import could_be_secret, credentials_in
from sandboxrun.judge.findings import Finding
from sandboxrun.judge.secrets import Known, Secret, find_shapes, without
from sandboxrun.pipeline.place import find_repository
from sandboxrun.pipeline.request import Caller, counted
from sandboxrun.pipeline.scene import Scene
from sandboxrun.policy.load import config_folder
from sandboxrun.store.state import state_path
from sandboxrun.workspace.secrets import hidden_entries, is_visible, top_entries

T = TypeVar("T")

# The key variables of every shipped agent end so, which saves reading their profiles.
KEY_ENDINGS = ("_API_KEY", "AUTH_TOKEN")
_OUR_OWN_FIELDS = frozenset({"run", "repo", "outcome", "op", "kind", "rule", "action"})


def known_secrets(scene: Scene) -> Known:
    if "secrets" not in scene.memo:
        declared = scene.rules.policy.secret_variables
        scene.memo["secrets"] = Known(_gather(scene.caller, declared, hidden_entries(scene.survey)))
    return cast("Known", scene.memo["secrets"])


def _known_to(caller: Caller) -> Known:
    entries = []
    with suppress(OSError, UsageError):
        entries = top_entries(find_repository(caller))
    return Known(_gather(caller, set(), entries))


def _gather(caller: Caller, declared: set[str], entries: Iterable[tuple[str, str, str]]) -> Iterator[Secret]:
    declared = declared | _own_agents_keys(caller)
    for name, value in (*caller.environ.items(), *caller.env_file.items()):
        if (name in declared or name.endswith(KEY_ENDINGS)) and could_be_secret(value.strip()):
            yield Secret(os.fsencode(value.strip()), name, is_certain=True)
        for part in credentials_in(name, value.strip(), any_name=name in caller.env_file):
            yield Secret(os.fsencode(part), name)
    if os.path.isdir(f"{(state := state_path(caller.environ, caller.cwd))}/logins"):
        from sandboxrun.agents.login import login_secrets

        yield from login_secrets(state)
    for file, name, value in entries:
        for part in credentials_in(name, value.strip(), any_name=True):
            yield Secret(os.fsencode(part), f"{name} in {file}")


def _own_agents_keys(caller: Caller) -> set[str]:
    keys: set[str] = set()
    with suppress(OSError):
        if os.path.isdir(folder := os.path.join(config_folder(caller.environ), "agents")):
            files = profile_files(caller.environ)
            for name in (name for name, file in files.items() if os.path.dirname(file) == folder):
                with suppress(PolicyError):
                    keys.update(key for endpoint in load_agent(name, files).profile.endpoints for key in endpoint.keys)
    return keys


def content_findings(scene: Scene, new: Iterable[Piece], old: Callable[[str | None], Iterable[Piece]]) -> list[Finding]:
    if "visible" not in scene.memo:
        scene.memo["visible"] = cache(lambda secret: is_visible(scene.survey, secret.value))
    return judge_content(known_secrets(scene), new, old, scene.memo["visible"])


def name_pieces(change: Change) -> list[Piece]:
    """A new path, and a link's target."""
    found = [] if change.before else [whole(change.path, os.fsencode(change.path), "the name")]
    if change.after and change.after.kind == "symlink":
        found.append(whole(change.path, os.fsencode(change.after.content), "the link's target"))
    return found


def read_changes(scene: Scene, changes: Sequence[Change]) -> tuple[tuple[Change, ...], list[Finding]]:
    """The changes with their digests, and the findings on their content, from one read of each file."""
    from hashlib import sha256

    read: list[Change] = []
    replaced = {change.path: change for change in changes if change.before}

    def new(files: Tree) -> Iterator[Piece]:
        for change in counted(scene.caller, "reading", changes):
            yield from name_pieces(change)
            after = change.after
            if not after or after.kind != "file":
                read.append(change)
                continue
            digest = sha256()
            if after.size < CHUNK:
                digest.update(data := files.read_small(change.path, after.size))
                yield whole(change.path, data)
            else:
                yield from pieces(change.path, _passed_to(digest.update, files.chunks(change.path)))
            entry = Entry("file", after.mode, after.size, digest.hexdigest(), after.inode, after.ctime_ns)
            read.append(Change(change.path, change.before, entry, change.stale))

    def old(repo: Tree, only: str | None) -> Iterator[Piece]:
        for path in replaced if only is None else replaced.keys() & {only}:
            before = replaced[path].before
            if before and not scene.survey.is_hidden(path):
                yield whole(path, os.fsencode(f"{path}\n{before.content}"))
                with suppress(OSError):
                    yield from pieces(path, repo.chunks(path)) if before.kind == "file" else ()

    with Tree(scene.survey.repo) as repo, Tree(scene.run.files) as files:
        findings = content_findings(scene, new(files), partial(old, repo))
    return tuple(read), findings


def _passed_to(take: Callable[[bytes], None], chunks: Iterable[bytes]) -> Iterator[bytes]:
    for chunk in chunks:
        take(chunk)
        yield chunk


def redacted(source: Scene | Caller, value: T) -> T:
    """A report, a finding, a command line or a text, with every secret in it replaced."""
    return cast("T", _redact(known_secrets(source) if isinstance(source, Scene) else _known_to(source), value))


def _redact(known: Known, value: Any) -> Any:
    if isinstance(value, str):
        data = value.encode(errors="surrogateescape")
        hits = known.find(data) + find_shapes(data)
        return without(data, hits).decode(errors="surrogateescape") if hits else value
    if not value or _is_clean(known, value):
        return value
    if isinstance(value, Struct):
        fields = (field for field in value.__struct_fields__ if field not in _OUR_OWN_FIELDS)
        return replace(value, **{field: _redact(known, getattr(value, field)) for field in fields})
    if isinstance(value, dict):
        return {_redact(known, key): _redact(known, item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        if half := len(value) // 2:  # so that the clean parts of a long list are passed over in bulk
            return _redact(known, value[:half]) + _redact(known, value[half:])
        return type(value)([_redact(known, value[0])])
    return value


def _is_clean(known: Known, value: object) -> bool:
    """One search of all its texts together."""
    try:
        data = json.encode(value)
    except UnicodeEncodeError:
        return False
    views = (data, data.replace(b"\\n", b"\n").replace(b"\\r", b"\r")) if b"\\" in data else (data,)
    return not any(known.find(view) or find_shapes(view) for view in views)
