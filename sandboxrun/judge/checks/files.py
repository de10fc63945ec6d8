"""One check on one file."""

from collections.abc import Iterable, Iterator, Sequence

from sandboxrun.judge.changes import Change
from sandboxrun.judge.checks.finding import State, matching, resolve
from sandboxrun.judge.checks.lines import line_faults
from sandboxrun.judge.checks.reading import Unreadable, documents_of, has_match, text_of
from sandboxrun.judge.checks.values import forbidden, unexpected
from sandboxrun.policy.checks import Check


class Comparison:
    def __init__(self, before: State, after: State, changes: Sequence[Change]) -> None:
        self.before, self.after = before, after
        self._changed = {
            c.path for c in changes if not (c.before and c.after and c.before.kind == c.after.kind == "dir")
        }

    def matching(self, patterns: Iterable[str]) -> list[str]:
        """On either side, so that deleting a file dodges nothing."""
        return sorted(
            {path for state in {self.before, self.after} for path in matching(state, patterns, self._changed)}
        )

    def changes_to(self, path: str) -> set[str]:
        """The changed paths that decide what a reader finds there."""
        return {step for state in (self.before, self.after) for step in resolve(state, path).visited} & self._changed

    def affected(self, check: Check) -> list[str]:
        paths = self.matching(check.patterns)
        return [path for path in paths if self.changes_to(path) or self.changes_to(judged_path(check, path))]

    def faults(self, check: Check, path: str) -> Iterator[str]:
        """Of the matched file, or of its neighbour. Raises Unreadable."""
        folder, _, name = path.rpartition("/")
        parent = resolve(self.after, folder)
        is_gone = parent.path is not None and not (
            parent.entry and self.after.lookup(f"{parent.path}/{name}".lstrip("/"))
        )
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
                from sandboxrun.judge.checks.schemas import schema_faults

                yield from schema_faults(schema, document)

    def _schema(self, path: str) -> object:
        try:
            if (data := content(self.before, path)) is None:
                raise Unreadable("it was not in the repository before the run")
            return documents_of(path, data)[0]
        except Unreadable as error:
            raise Unreadable(f"its schema {path} is of no use: {error}") from None


def judged_path(check: Check, path: str) -> str:
    return path[: path.rfind("/") + 1] + check.beside.removeprefix("./") if check.beside else path


def content(state: State, path: str) -> bytes | None:
    return state.read(str(resolve(state, path).path)) if _has_file(state, path) else None


def _has_file(state: State, path: str) -> bool:
    target = resolve(state, path)
    if target.path is None:
        raise Unreadable("it is behind a link that leaves the repository, or never ends")
    if target.entry and target.entry.kind != "file":
        raise Unreadable("it is not a regular file")
    return target.entry is not None
