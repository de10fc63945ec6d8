"""Finding the files that a check applies to, following links as a program that reads them would, and checking each."""

from collections.abc import Iterable, Iterator, Sequence, Set

from msgspec import Struct

from sandboxrun.checks.reading import MAX_BYTES, Unreadable, documents_of, has_match, text_of
from sandboxrun.checks.values import forbidden, line_faults, unexpected
from sandboxrun.fs.paths import join, resolve
from sandboxrun.judge.changes import Change, Entry, link_text
from sandboxrun.policy.items import Check
from sandboxrun.policy.patterns import components, matches_wildcards
from sandboxrun.policy.text import nfc
from sandboxrun.policy.values import show_size
from sandboxrun.workspace.states import TreeState
lazy from sandboxrun.checks.schemas import schema_faults


class LinkTarget(Struct, frozen=True):
    path: str | None  # None where a link leaves the repository, or never ends
    entry: Entry | None
    visited: tuple[str, ...]  # every path on the way


class BeforeAndAfter:
    def __init__(self, before: TreeState, after: TreeState, changes: Sequence[Change]) -> None:
        self.before, self.after = before, after
        self._changed = {c.path for c in changes if not (c.before and c.after and c.before.kind == c.kind == "dir")}

    def matching(self, patterns: Iterable[str], *, any_case: bool = False) -> list[str]:
        """Return the paths that match before or after the changes, so that deleting a file evades no check."""
        states = {self.before, self.after}
        return sorted(
            {path for state in states for path in matching(state, patterns, self._changed, any_case=any_case)}
        )

    def changes_to(self, path: str) -> set[str]:
        """Return the changed paths that affect what a program finds at this path."""
        return {step for state in (self.before, self.after) for step in follow(state, path).visited} & self._changed

    def affected(self, check: Check) -> list[str]:
        """Return the files to check. Their names may have any case, since some programs and disks ignore it."""
        paths = self.matching(check.patterns, any_case=True)
        return [path for path in paths if self.changes_to(path) or self.changes_to(judged_path(check, path))]

    def faults(self, check: Check, path: str) -> Iterator[str]:
        """Yield what is wrong with the matched file, or with the one that `beside` names. This may raise Unreadable."""
        folder, _, name = path.rpartition("/")
        parent = follow(self.after, folder)
        is_gone = parent.path is not None and not (parent.entry and self.after.lookup(join(parent.path, name)))
        judged = judged_path(check, path)
        if is_gone and check.beside:
            return
        if not is_gone and not _has_file(self.after, judged):
            yield f"it must exist beside {path}" if check.beside else "it is a link to nothing"
            return
        data = content(self.after, judged) if check.reads_files else None
        if check.reads_lines:
            yield from line_faults(check, content(self.before, judged), data)
        if data is not None:
            yield from self._content_faults(check, judged, data)

    def _content_faults(self, check: Check, path: str, data: bytes) -> Iterator[str]:
        if check.require_text is not None and not has_match(check.require_text, text_of(data)):
            yield f"it has no text that matches {check.require_text}"
        documents = documents_of(path, data) if check.reads_values else []
        schema = self._schema(check.schema) if isinstance(check.schema, str) else check.schema
        for document in documents:
            yield from forbidden(document, check.forbid)
            yield from unexpected(document, check.expect)
            if check.schema:
                yield from schema_faults(schema, document)

    def _schema(self, path: str) -> object:
        try:
            if (data := content(self.before, path)) is None:
                raise Unreadable("it was not in the repository before the run")
            return documents_of(path, data)[0]
        except Unreadable as error:
            raise Unreadable(f"its schema {path} is of no use: {error}") from None


def follow(state: TreeState, path: str, start: str = "") -> LinkTarget:
    """Resolve a path through its links. As in the kernel, resolution stops at anything that is not a folder."""
    way = resolve(path, lambda step: link_text(state.lookup(step)), state.root, start)
    for number, step in enumerate(way.visited[:-1], 1):
        if not (entry := state.lookup(step)) or entry.kind not in ("dir", "symlink"):
            return LinkTarget(step, None, way.visited[:number])
    return LinkTarget(way.path, None if way.path is None else state.lookup(way.path), way.visited)


def matching(
    state: TreeState, patterns: Iterable[str], changed: Set[str] = frozenset(), *, any_case: bool = False
) -> set[str]:
    """Return the matching paths, with links unresolved. A folder reached through a changed path is searched again."""
    return {path for pattern in patterns for path in _walk(state, pattern, changed, any_case)}


def judged_path(check: Check, path: str) -> str:
    return path[: path.rfind("/") + 1] + check.beside.removeprefix("./") if check.beside else path


def content(state: TreeState, path: str) -> bytes | None:
    """Read the file that a reader finds at the path, or return None if there is none."""
    if not _has_file(state, path):
        return None
    try:
        tree, inner = state.content_of(str(follow(state, path).path))
        data = tree.read(inner, MAX_BYTES)
    except OSError as error:
        raise Unreadable(f"it cannot be read: {error.strerror}") from None
    if data is None:
        raise Unreadable(f"only a regular file of up to {show_size(MAX_BYTES)} can be judged")
    return data


def _walk(state: TreeState, pattern: str, changed: Set[str], any_case: bool) -> Iterator[str]:
    names = _components(state, pattern)
    plain = (lambda text: nfc(text).casefold()) if any_case else nfc
    pending, seen = [("", "", 0, False)], set()
    for prefix, folder, index, is_changed in pending:
        if (folder, index, is_changed) in seen:  # this is what ends a loop of links
            continue
        seen.add((folder, index, is_changed))
        wanted = names[index]
        if wanted == "**":
            pending.append((prefix, folder, index + 1, is_changed))
        is_exact = "*" not in wanted and wanted.isascii()
        listed = set() if is_exact and not any_case else set(state.names(folder)) - {".git"}
        for name in sorted(listed | {wanted} if is_exact else listed):
            is_wanted = matches_wildcards(wanted, name) or matches_wildcards(plain(wanted), plain(name))
            if not is_wanted or not state.lookup(join(folder, name)):
                continue
            target = follow(state, name, folder)
            is_folder = target.entry is not None and target.entry.kind == "dir"
            passes_change = not changed.isdisjoint(target.visited)
            if index == len(names) - 1:
                if not (is_folder and "*" in wanted):
                    yield prefix + name
            elif is_folder and target.path is not None:
                pending.append((f"{prefix}{name}/", target.path, index + (wanted != "**"), is_changed or passes_change))
            elif target.path is None and passes_change:
                yield prefix + name  # anything could lie behind it


def _has_file(state: TreeState, path: str) -> bool:
    target = follow(state, path)
    if target.path is None:
        raise Unreadable("it is behind a link that leaves the repository, or never ends")
    if target.entry and target.entry.kind != "file":
        raise Unreadable("it is not a regular file")
    return target.entry is not None


def _components(state: TreeState, pattern: str) -> list[str]:
    """Split a pattern. One that names a folder stands for every file below it."""
    names = components(pattern)
    entry = None if "*" in pattern else follow(state, pattern).entry
    if pattern.endswith("/") or (entry and entry.kind == "dir"):
        names.append("**")
    return [*names, "*"] if names[-1] == "**" else names
