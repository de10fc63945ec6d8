"""Reading YAML into typed values. Every value keeps its line, so that an error or a finding can name it."""

import marshal
import os
import zlib
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NoReturn, Union, get_args, get_origin
lazy import difflib

import msgspec
from msgspec import Struct
lazy import yaml

from sandboxrun import log
from sandboxrun.errors import PolicyError
from sandboxrun.fs import durable
from sandboxrun.policy.keys import Section
from sandboxrun.policy.text import CURLY_QUOTES
lazy from sandboxrun.policy.parsing import parse

_FORMAT = 1
_NULL = "tag:yaml.org,2002:null"


class _Node(Struct, frozen=True):
    shape: str  # scalar, sequence or mapping
    tag: str
    line: int
    is_quoted: bool
    value: Any  # text, a list of nodes, or a list of pairs of nodes


class Field(Struct, frozen=True):
    attribute: str
    kind: Any
    is_required: bool


def read_document(data: bytes, name: str, kind: type, cache: str | None = None) -> tuple[Any, dict[str, int]]:
    """Return the value, and the line of every key and item, such as `write.allow` and `write.allow[0]`.

    A Struct is read into an instance of itself, and a Section into a dictionary.
    """
    reader = _DocumentReader(name)
    return reader.read(_read_tree(data, name, cache), kind, ""), reader.lines


def fields_of(kind: Any) -> dict[str, Field]:
    """Return the fields of a Section or a Struct by their names in a file. Any other type has none."""
    if isinstance(kind, type) and issubclass(kind, Section):
        return {name: Field(name, key.kind, key.is_required) for name, key in kind.declared_keys().items()}
    if isinstance(kind, type) and issubclass(kind, Struct):
        return {each.encode_name: Field(each.name, each.type, each.required) for each in msgspec.structs.fields(kind)}
    return {}


def suggest(word: str, choices: list[str]) -> str:
    """Return a hint for a word that is not among the choices, with the closest one if there is one."""
    close = difflib.get_close_matches(word.lower(), choices, n=1, cutoff=0.5)
    listed = ", ".join(choices) or "none"
    return f"did you mean '{close[0]}'? Valid here: {listed}" if close else f"valid here: {listed}"


def _read_tree(data: bytes, name: str, cache: str | None) -> _Node:
    """Parse the file, or take its tree from the cache. A cached tree saves the 6 ms that importing PyYAML takes.

    It is used only for the very same bytes, and every value in it is checked again.
    """
    path = f"{cache}/{zlib.crc32(data):08x}"
    if cache:
        with log.best_effort("use a cached policy", OSError, EOFError, ValueError, TypeError), open(path, "rb") as file:
            key, plain = marshal.loads(file.read())
            if key == (_FORMAT, data):
                return _to_node(plain)
    plain = parse(data, name)
    if cache:
        with log.best_effort("cache a policy"):
            os.makedirs(cache, 0o700, exist_ok=True)
            durable.replace(path, marshal.dumps(((_FORMAT, data), plain)), sync=False)
    return _to_node(plain)


def _to_node(plain: tuple[Any, ...]) -> _Node:
    shape, tag, line, is_quoted, value = plain
    if shape == "mapping":
        value = [(_to_node(key), _to_node(item)) for key, item in value]
    elif shape == "sequence":
        value = [*map(_to_node, value)]
    return _Node(shape, tag, line, is_quoted, value)


class _DocumentReader:
    def __init__(self, name: str) -> None:
        self.name = name
        self.lines: dict[str, int] = {}

    def fail(self, node: _Node, where: str, problem: str, hint: str = "") -> NoReturn:
        raise PolicyError(f"{self.name}:{node.line}: {where}{where and ': '}{problem}", hint)

    def read(self, node: _Node, kind: Any, where: str) -> Any:
        self.lines.setdefault(where, node.line)
        if not node.tag.startswith("tag:yaml.org,2002:"):
            self.fail(node, where, f"YAML reads {node.tag} as a tag", "there is no '!'; exceptions go under write.deny")
        origin, arguments = get_origin(kind), get_args(kind)
        if origin in (Union, UnionType) and NoneType in arguments:
            return self.read(node, arguments[0], where)
        if origin in (Union, UnionType):  # text, or else a mapping
            return self.read(node, arguments[node.shape == "mapping"], where)
        if origin is Annotated:
            return self.checked(node, self.read(node, arguments[0], where), arguments[1], where)
        if origin is tuple:
            items = self.items(node, where)
            return tuple(self.read(item, arguments[0], f"{where}[{n}]") for n, item in enumerate(items))
        if origin is dict:
            mapping = {}
            for key, value in self.pairs(node, where):
                inner = f"{where}.{key.value}"
                name = self.read(key, arguments[0], inner)
                mapping[name] = self.read(value, arguments[1], inner)
            return mapping
        if fields := fields_of(kind):
            return self.struct(node, kind, fields, where)
        if kind is Any and node.shape != "scalar":
            return self.read(node, dict[str, Any] if node.shape == "mapping" else tuple[Any, ...], where)
        return self.scalar(node, kind, where)

    def checked(self, node: _Node, value: Any, check: Any, where: str) -> Any:
        try:
            check(value)
        except ValueError as error:
            self.fail(node, where, f"'{value}': {error}" if isinstance(value, str) else str(error))
        return value

    def items(self, node: _Node, where: str) -> list[_Node]:
        """Return the items of a list. A single value counts as a list of one, and null as an empty list."""
        is_bare = node.shape == "scalar" and not node.is_quoted and "{" not in node.value
        if is_bare and any(mark in node.value for mark in (",", "/ ", " - ")):
            hint = "write a list, as in [a, b], or put quotes around a single value"
            self.fail(node, where, f"'{node.value}' looks like several values", hint)
        if node.shape == "sequence":
            return list(node.value)
        return [] if node.tag == _NULL else [node]

    def pairs(self, node: _Node, where: str) -> list[tuple[_Node, _Node]]:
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

    def struct(self, node: _Node, kind: Any, fields: dict[str, Field], where: str) -> Any:
        values = {}
        for key, value in self.pairs(node, where):
            if key.value not in fields:
                self.fail(key, where, f"unknown key '{key.value}'", suggest(key.value, list(fields)))
            inner = f"{where}.{key.value}" if where else key.value
            self.lines[inner] = key.line
            values[fields[key.value].attribute] = self.read(value, fields[key.value].kind, inner)
        for name, field in fields.items():
            if field.is_required and field.attribute not in values:
                self.fail(node, where, f"'{name}' is missing", "add `version: 1`" if name == "version" else "add it")
        try:
            return values if issubclass(kind, Section) else kind(**values)
        except ValueError as error:  # __post_init__ checks the keys in combination
            self.fail(node, where, str(error))

    def scalar(self, node: _Node, kind: Any, where: str) -> Any:
        if node.tag == _NULL and not node.value:
            self.fail(node, where, "it has no value", f"give it one, or {'write null' if kind is Any else 'remove it'}")
        if node.shape != "scalar" or (node.tag == _NULL and kind is not Any):
            self.fail(node, where, "expected a single value", "put quotes around text that holds ': ' or brackets")
        if "\0" in node.value:
            self.fail(node, where, "holds a NUL character", "remove it")
        if not node.is_quoted and node.value.startswith(tuple(CURLY_QUOTES)):
            self.fail(node, where, "it starts with a curly quote", "use straight quotes")
        if kind is Any:
            try:
                return yaml.constructor.SafeConstructor().construct_object(yaml.ScalarNode(node.tag, node.value))
            except yaml.YAMLError, ValueError, LookupError, AttributeError:
                self.fail(node, where, f"YAML cannot read '{node.value}' as a date or a number", "put quotes around it")
        # Convert the text and ignore YAML's guess at a type, so that `off` and `1.10` stay as they were typed.
        try:
            return msgspec.convert(node.value, kind, strict=False)
        except msgspec.ValidationError:
            if get_origin(kind) is Literal:
                self.fail(node, where, f"'{node.value}' is not valid", suggest(node.value, [*map(str, get_args(kind))]))
            expected = "true or false" if kind is bool else "a whole number"
            self.fail(node, where, f"'{node.value}' is not {expected}")
