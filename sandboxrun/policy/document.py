"""YAML into typed values, with the line of each, and errors that name it."""

from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NoReturn, TypeVar, Union, get_args, get_origin

import msgspec

from sandboxrun.errors import PolicyError
from sandboxrun.policy.syntax import Node, read_tree
from sandboxrun.policy.text import CURLY_QUOTES

T = TypeVar("T")
_NULL = "tag:yaml.org,2002:null"


def read_document(data: bytes, name: str, kind: type[T], cache: str | None = None) -> tuple[T, dict[str, int]]:
    """The value, and the line of every key and item, such as `write.allow` and `write.allow[0]`."""
    reader = _Reader(name)
    return reader.read(read_tree(data, name, cache), kind, ""), reader.lines


def nearest(word: str, choices: list[str]) -> str:
    """Advice for a word that is none of the choices."""
    import difflib

    close = difflib.get_close_matches(word.lower(), choices, n=1, cutoff=0.5)
    listed = ", ".join(choices) or "none"
    return f"did you mean '{close[0]}'? Valid here: {listed}" if close else f"valid here: {listed}"


class _Reader:
    def __init__(self, name: str) -> None:
        self.name = name
        self.lines: dict[str, int] = {}

    def fail(self, node: Node, where: str, problem: str, hint: str = "") -> NoReturn:
        raise PolicyError(f"{self.name}:{node.line}: {where}{where and ': '}{problem}", hint)

    def read(self, node: Node, kind: Any, where: str) -> Any:
        self.lines.setdefault(where, node.line)
        if not node.tag.startswith("tag:yaml.org,2002:"):
            self.fail(node, where, f"YAML reads {node.tag} as a tag", "there is no '!'; exceptions go under write.deny")
        origin, arguments = get_origin(kind), get_args(kind)
        if origin in (Union, UnionType) and NoneType in arguments:
            return self.read(node, arguments[0], where)
        if origin is Annotated:
            return self.checked(node, self.read(node, arguments[0], where), arguments[1], where)
        if origin is tuple:
            items = self.items(node, where)
            return tuple(self.read(item, arguments[0], f"{where}[{n}]") for n, item in enumerate(items))
        if origin is dict:
            return {
                self.read(key, arguments[0], f"{where}.{key.value}"): self.read(
                    value, arguments[1], f"{where}.{key.value}"
                )
                for key, value in self.pairs(node, where)
            }
        if isinstance(kind, msgspec.StructMeta):
            return self.struct(node, kind, where)
        if kind is Any and node.shape != "scalar":
            return self.read(node, dict[str, Any] if node.shape == "mapping" else tuple[Any, ...], where)
        return self.scalar(node, kind, where)

    def checked(self, node: Node, value: Any, check: Any, where: str) -> Any:
        try:
            check(value)
        except ValueError as error:
            self.fail(node, where, f"'{value}': {error}" if isinstance(value, str) else str(error))
        return value

    def items(self, node: Node, where: str) -> list[Node]:
        """One value stands for a list of one, and no value for an empty list."""
        is_bare = node.shape == "scalar" and not node.is_quoted and "{" not in node.value
        if is_bare and any(mark in node.value for mark in (",", "/ ", " - ")):
            hint = "write a list, as in [a, b], or put quotes around a single value"
            self.fail(node, where, f"'{node.value}' looks like several values", hint)
        return list(node.value) if node.shape == "sequence" else [] if node.tag == _NULL else [node]

    def pairs(self, node: Node, where: str) -> list[tuple[Node, Node]]:
        if node.tag == _NULL:
            return []
        if node.shape != "mapping":
            self.fail(node, where, "expected keys with values", "write `key: value`, with a space after the colon")
        seen: dict[str, int] = {}
        for key, _ in node.value:
            if key.shape != "scalar":
                self.fail(key, where, "a key must be plain text")
            if key.value in seen:
                self.fail(key, where, f"'{key.value}' is repeated", f"merge it with the one on line {seen[key.value]}")
            seen[key.value] = key.line
        return list(node.value)

    def struct(self, node: Node, kind: Any, where: str) -> Any:
        fields = dict(zip(kind.__struct_encode_fields__, kind.__struct_fields__, strict=True))
        types = {name: hint for base in kind.__mro__ for name, hint in getattr(base, "__annotations__", {}).items()}
        values = {}
        for key, value in self.pairs(node, where):
            if key.value not in fields:
                self.fail(key, where, f"unknown key '{key.value}'", nearest(key.value, list(fields)))
            inner = f"{where}.{key.value}" if where else key.value
            self.lines[inner] = key.line
            values[fields[key.value]] = self.read(value, types[fields[key.value]], inner)
        try:
            return kind(**values)
        except ValueError as error:  # from __post_init__, about the keys taken together
            self.fail(node, where, str(error))
        except TypeError:
            missing = next(f.encode_name for f in msgspec.structs.fields(kind) if f.required and f.name not in values)
            self.fail(node, where, f"'{missing}' is missing", "add `version: 1`" if missing == "version" else "add it")

    def scalar(self, node: Node, kind: Any, where: str) -> Any:
        if node.shape != "scalar" or (node.tag == _NULL and kind is not Any):
            self.fail(node, where, "expected a single value", "put quotes around text that holds ': ' or brackets")
        if "\0" in node.value:
            self.fail(node, where, "holds a NUL character", "remove it")
        if not node.is_quoted and node.value.startswith(tuple(CURLY_QUOTES)):
            self.fail(node, where, "it starts with a curly quote", "use straight quotes")
        if node.tag == _NULL and not node.value:
            self.fail(node, where, "it has no value", "give it one, or write null")
        if kind is Any:
            from sandboxrun.policy.parsing import typed

            return typed(node.tag, node.value)
        # From the text, not from YAML's guess at a type: `off` and `1.10` stay as they were typed.
        try:
            return msgspec.convert(node.value, kind, strict=False)
        except msgspec.ValidationError:
            if get_origin(kind) is Literal:
                self.fail(node, where, f"'{node.value}' is not valid", nearest(node.value, [*map(str, get_args(kind))]))
            expected = "true or false" if kind is bool else "a whole number"
            self.fail(node, where, f"'{node.value}' is not {expected}")
