"""A record in a few words, for a terminal or a chat room. Whoever shows these lines escapes them."""

from typing import Any

from sandboxrun.store.audit_reader import Record

_ITEMS = 5
_WIDTH = 200


def items(record: Record, key: str) -> list[Any]:
    value = record.get(key)
    return value if isinstance(value, list) else []


def entries(record: Record, key: str) -> list[Record]:
    return [item for item in items(record, key) if isinstance(item, dict)]


def mapping(record: Record, key: str) -> Record:
    value = record.get(key)
    return value if isinstance(value, dict) else {}


def describe(record: Record) -> list[str]:
    """A headline, then details. Short however large the record is."""
    who = _words(record, "user") + (f" (uid {record['uid']})" if "uid" in record else "")
    headline = f"{_words(record, 'time', 'event', 'run', 'outcome')}  {who.strip()}  {_words(record, 'repo')}"
    details = {
        "command": [" ".join(map(str, items(mapping(record, "command"), "argv")))],
        "task": [_words(record, "task")],
        "label": [f"{key}={value}" for key, value in mapping(record, "labels").items()],
        "delegated by": [" < ".join(map(str, items(record, "parents")))],
        "next step": [_words(record, "step") if record.get("step") != "finish" else ""],
        "created": [_words(creation, "id", "field") for creation in entries(record, "creations")],
        "change": [_words(change, "op", "path") for change in entries(record, "changes")],
        "finding": [_words(finding, "action", "rule", "path", "message") for finding in entries(record, "findings")],
        "error": [_words(mapping(record, "error"), "message")],
    }
    lines = [headline.rstrip()]
    for name, values in details.items():
        lines += [f"  {name}: {value}" for value in values[:_ITEMS] if value]
        if len(values) > _ITEMS:
            lines.append(f"  {name}: and {len(values) - _ITEMS:,} more")
    return [line if len(line) <= _WIDTH else line[: _WIDTH - 3] + "..." for line in lines]


def _words(record: Record, *keys: str) -> str:
    return "  ".join(str(record[key]) for key in keys if record.get(key) is not None)
