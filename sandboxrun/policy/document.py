"""YAML into typed values, with the line of each, and errors that name it."""

from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NoReturn, TypeVar, Union, get_args, get_origin

import msgspec
import yaml
from yaml import MappingNode, Node, ScalarNode, SequenceNode

from sandboxrun.errors import PolicyError
from sandboxrun.policy.text import CURLY_QUOTES, encoding_of, slip_in

T = TypeVar("T")
MAX_NESTING = 100
MAX_VALUES = 200_000
_NULL = "tag:yaml.org,2002:null"


def read_document(data: bytes, name: str, kind: type[T]) -> tuple[T, dict[str, int]]:
    """The value, and the line of every key and item, such as `write.allow` and `write.allow[0]`."""
    try:
        text = data.decode(encoding_of(data))
        documents = list(yaml.compose_all(text, yaml.CSafeLoader))
    except UnicodeDecodeError as error:
        number = data.count(b"\n", 0, error.start) + 1
        raise PolicyError(f"{name}:{number}: this is not UTF-8 text", "save it as UTF-8") from None
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(text, name, error) from None
    except yaml.YAMLError as error:
        raise PolicyError(f"{name}: {str(error).splitlines()[0]}", "save it as plain YAML, in UTF-8") from None
    documents = [node for node in documents if node.tag != _NULL]
    if len(documents) != 1:
        raise PolicyError(f"{name}:1: holds {len(documents)} YAML documents", "write one, starting with `version: 1`")
    reader = _Reader(name)
    return reader.read(documents[0], kind, ""), reader.lines


def _syntax_error(text: str, name: str, error: yaml.MarkedYAMLError) -> PolicyError:
    number = error.problem_mark.line if error.problem_mark else 0
    lines = text.splitlines()
    line = "".join(lines[number : number + 1])
    hint = "check the brackets, quotes and indentation there"
    if "\t" in line:
        hint = "indent with spaces: YAML takes no tabs"
    elif slip := slip_in("".join(lines[max(number - 1, 0) : number + 1]), takes_tabs=True):
        hint = slip
    elif "*" in line or "@" in line:
        hint = "put quotes around a value that starts with * or @"
    return PolicyError(f"{name}:{number + 1}: not valid YAML: {error.problem}", hint)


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
        raise PolicyError(f"{self.name}:{node.start_mark.line + 1}: {where}{where and ': '}{problem}", hint)

    def read(self, node: Node, kind: Any, where: str) -> Any:
        self.lines.setdefault(where, node.start_mark.line + 1)
        if len(self.lines) > MAX_VALUES or where.count(".") + where.count("[") > MAX_NESTING:
            self.fail(node, "", "its aliases expand too far", "write the values out")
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
        if kind is Any and not isinstance(node, ScalarNode):
            return self.read(node, dict[str, Any] if isinstance(node, MappingNode) else tuple[Any, ...], where)
        return self.scalar(node, kind, where)

    def checked(self, node: Node, value: Any, check: Any, where: str) -> Any:
        try:
            check(value)
        except ValueError as error:
            self.fail(node, where, f"'{value}': {error}" if isinstance(value, str) else str(error))
        return value

    def items(self, node: Node, where: str) -> list[Node]:
        """One value stands for a list of one, and no value for an empty list."""
        is_bare = isinstance(node, ScalarNode) and not node.style and "{" not in node.value
        if is_bare and any(mark in node.value for mark in (",", "/ ", " - ")):
            hint = "write a list, as in [a, b], or put quotes around a single value"
            self.fail(node, where, f"'{node.value}' looks like several values", hint)
        return node.value if isinstance(node, SequenceNode) else [] if node.tag == _NULL else [node]

    def pairs(self, node: Node, where: str) -> list[tuple[ScalarNode, Node]]:
        if node.tag == _NULL:
            return []
        if not isinstance(node, MappingNode):
            self.fail(node, where, "expected keys with values", "write `key: value`, with a space after the colon")
        seen: dict[str, int] = {}
        for key, _ in node.value:
            if not isinstance(key, ScalarNode):
                self.fail(key, where, "a key must be plain text")
            if key.value in seen:
                self.fail(key, where, f"'{key.value}' is repeated", f"merge it with the one on line {seen[key.value]}")
            seen[key.value] = key.start_mark.line + 1
        return list(node.value)

    def struct(self, node: Node, kind: Any, where: str) -> Any:
        fields = dict(zip(kind.__struct_encode_fields__, kind.__struct_fields__, strict=True))
        types = {name: hint for base in kind.__mro__ for name, hint in getattr(base, "__annotations__", {}).items()}
        values = {}
        for key, value in self.pairs(node, where):
            if key.value not in fields:
                self.fail(key, where, f"unknown key '{key.value}'", nearest(key.value, list(fields)))
            inner = f"{where}.{key.value}" if where else key.value
            self.lines[inner] = key.start_mark.line + 1
            values[fields[key.value]] = self.read(value, types[fields[key.value]], inner)
        try:
            return kind(**values)
        except ValueError as error:  # from __post_init__, about the keys taken together
            self.fail(node, where, str(error))
        except TypeError:
            missing = next(f.encode_name for f in msgspec.structs.fields(kind) if f.required and f.name not in values)
            self.fail(node, where, f"'{missing}' is missing", "add `version: 1`" if missing == "version" else "add it")

    def scalar(self, node: Node, kind: Any, where: str) -> Any:
        if not isinstance(node, ScalarNode) or (node.tag == _NULL and kind is not Any):
            self.fail(node, where, "expected a single value", "put quotes around text that holds ': ' or brackets")
        if "\0" in node.value:
            self.fail(node, where, "holds a NUL character", "remove it")
        if not node.style and node.value.startswith(tuple(CURLY_QUOTES)):
            self.fail(node, where, "it starts with a curly quote", "use straight quotes")
        if node.tag == _NULL and not node.value:
            self.fail(node, where, "it has no value", "give it one, or write null")
        if kind is Any:
            return yaml.constructor.SafeConstructor().construct_object(node)
        # From the text, not from YAML's guess at a type: `off` and `1.10` stay as they were typed.
        try:
            return msgspec.convert(node.value, kind, strict=False)
        except msgspec.ValidationError:
            if get_origin(kind) is Literal:
                self.fail(node, where, f"'{node.value}' is not valid", nearest(node.value, [*map(str, get_args(kind))]))
            expected = "true or false" if kind is bool else "a whole number"
            self.fail(node, where, f"'{node.value}' is not {expected}")
