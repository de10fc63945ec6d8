"""Writing the carried settings into a private home, and the records by which later runs follow the user's changes."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from sandboxrun import log
from sandboxrun.agents.carrying import Setting
from sandboxrun.agents.formats import dump_settings
from sandboxrun.agents.settings import edited
from sandboxrun.fs import durable
from sandboxrun.fs.host import head
from sandboxrun.sandbox.home import get_file, put_file

_MAX_BYTES = 1 << 24


def write_carried(home: str, settings: Sequence[Setting], record: str | None) -> None:
    """Replace what earlier runs carried into the home. Their `record` lies outside it, where no command can edit it."""
    if record:
        earlier = _load(record)
        for file in dict.fromkeys(file for file, _ in earlier):
            _write(home, file, [(keys, None) for name, keys in earlier if name == file])
        _save(record, [[setting.file, list(setting.keys)] for setting in settings])
    for file in dict.fromkeys(setting.file for setting in settings):
        _write(home, file, [(setting.keys, setting.value) for setting in settings if setting.file == file])


@contextmanager
def said_once(record: str, notes: list[str]) -> Iterator[list[str]]:
    """Yield the notes, or none if the last run showed the same ones.

    They are recorded as shown only if the block succeeds, since a sandbox that fails to start shows nothing.
    """
    yield [] if _load(record) == sorted(notes) else notes
    with log.best_effort("record what was left out"):
        _save(record, sorted(notes))


def _save(record: str, items: list[Any]) -> None:
    if _load(record) != items:
        os.makedirs(os.path.dirname(record), 0o700, exist_ok=True)
        durable.replace(record, json.dumps(items).encode(), sync=False)


def _load(record: str) -> list[Any]:
    with log.best_effort(f"read {record}", ValueError):
        return list(json.loads(head(record, _MAX_BYTES) or b"[]"))
    return []


def _write(home: str, file: str, values: Sequence[tuple[Sequence[str], Any]]) -> None:
    """Set each value, or remove it if it is None."""

    def edit(content: Any) -> Any:
        for keys, value in values:
            content = _with(content, keys, value)
        return content

    keys, whole = values[0]
    if keys:
        put_file(home, file, edited(file, get_file(home, file), edit))
    elif isinstance(whole, str):
        put_file(home, file, whole.encode(errors="replace"))
    else:
        put_file(home, file, None if whole is None else dump_settings(file, whole))


def _with(content: Any, keys: Sequence[str], value: Any) -> Any:
    if not keys:
        return value
    table = content if isinstance(content, dict) else {}
    inner = _with(table.get(keys[0]), keys[1:], value)
    rest = {key: item for key, item in table.items() if key != keys[0]}
    return rest if value is None and not inner else rest | {keys[0]: inner}
