"""Reading a file's bytes as text or as values. Anything that two parsers could read differently is an error."""

import json
import re
import tomllib
from collections.abc import Iterable
from typing import Any

import yaml
from yaml import MappingNode, Node, ScalarNode, SequenceNode

from sandboxrun.policy.text import encoding_of, nfc, typo_hint

MAX_BYTES = 4 << 20
_MAX_VALUES = 200_000
_MAX_DEPTH = 100
_PROSE = ("md", "mdx", "mdc", "markdown", "txt", "rst", "html")
_TAG = "tag:yaml.org,2002:"


class Unreadable(Exception):
    """A file cannot be checked. The message says why, without quoting the file."""


def text_of(data: bytes) -> str:
    try:
        text = data.decode(encoding_of(data))
    except UnicodeError:
        raise Unreadable("it is not UTF-8 text") from None
    if "\0" in text:
        raise Unreadable("it is not text")
    return text.replace("\r\n", "\n")


def has_match(pattern: str, text: str) -> bool:
    """Search the text for a regular expression, ignoring differences in Unicode normalization."""
    return bool(re.search(pattern, text) or re.search(nfc(pattern), nfc(text)))


def documents_of(path: str, data: bytes) -> list[Any]:
    """Parse a file into at least one document. Its extension decides the format, and the default is YAML."""
    text, ending = text_of(data), path.rpartition(".")[2].lower()
    try:
        if ending == "json":
            return [json.loads(text, object_pairs_hook=_unique_keys, parse_constant=_no_constant)]
        if ending == "toml":
            return [_toml(text)]
        return _front_matter(text) if ending in _PROSE else _yaml(text)
    except yaml.MarkedYAMLError as error:
        line = f" on line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise Unreadable(f"it is not valid YAML{line}: {error.problem}{_advice(text, ending)}") from None
    except json.JSONDecodeError as error:
        raise Unreadable(f"it is not valid JSON on line {error.lineno}: {error.msg}{_advice(text, ending)}") from None
    except Unreadable as error:
        raise Unreadable(f"{error}{_advice(text, ending) if ending == 'toml' else ''}") from None
    except yaml.YAMLError, ValueError, LookupError, RecursionError:
        raise Unreadable("it cannot be parsed") from None


def _advice(text: str, ending: str) -> str:
    """Return a hint about what an editor may have left in the file, which parsers rarely name."""
    if "\r" in text:
        return "; end its lines with LF or CRLF, not CR"
    if not text.strip():
        return "; it is empty"
    if ending == "json" and re.search(r",\s*[]}]|^[ \t]*/[/*]", text, re.MULTILINE):
        return "; JSON takes no comments, and no comma before a closing bracket"
    typo = None if ending in _PROSE else typo_hint(text, takes_tabs=ending in ("json", "toml"))
    return f"; perhaps {typo}" if typo else ""


def _no_constant(name: str) -> None:
    raise Unreadable(f"{name} is not JSON")


def _unique_keys(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    found = {}
    for key, value in pairs:
        if key in found:
            raise Unreadable(f"it is ambiguous: the key '{key[:60]}' is repeated")
        found[key] = value
    return found


def _toml(text: str) -> Any:
    try:
        return json.loads(json.dumps(tomllib.loads(text), default=lambda moment: moment.isoformat()))
    except tomllib.TOMLDecodeError as error:
        raise Unreadable(f"it is not valid TOML: {str(error)[:200]}") from None


def _front_matter(text: str) -> list[Any]:
    fence = text.lstrip("\ufeff \t\r\n")[:3]
    if fence not in ("---", "+++"):
        return [{}]
    opening, body, *rest = (*text.split(fence, 2), "")  # some readers stop at a fence anywhere in a line
    is_fenced = re.match(r"[ \t]*\n", body) and body.endswith("\n") and re.match(r"[ \t]*(\n|\Z)", rest[0])
    if opening or len(rest) < 2 or not is_fenced:
        raise Unreadable(f"its front matter is ambiguous: it starts on line 1, and {fence} stands alone at each end")
    return _yaml(body) if fence == "---" else [_toml(body)]


def _yaml(text: str) -> list[Any]:
    if re.search("[\x85\u2028\u2029]", text):
        raise Unreadable("it is ambiguous: it has a Unicode line break, which only some YAML readers take for one")
    builder = _YamlBuilder()
    documents = [builder.build(node, 0) for node in yaml.compose_all(text, yaml.CSafeLoader)]
    while documents and documents[-1] is None:
        documents.pop()
    return documents or [None]


class _YamlBuilder:
    """A converter of YAML nodes to values, which expands aliases up to a limit and keeps keys as they were typed."""

    def __init__(self) -> None:
        self._left = _MAX_VALUES
        self._scalars = yaml.constructor.SafeConstructor()

    def build(self, node: Node, depth: int) -> Any:
        self._left -= 1
        if self._left < 0 or depth > _MAX_DEPTH:
            raise Unreadable("it has too many values or levels to judge, with its aliases written out")
        tag = node.tag.removeprefix(_TAG)
        if isinstance(node, MappingNode) and tag == "map":
            return self._mapping(node, depth + 1)
        if isinstance(node, SequenceNode) and tag == "seq":
            return [self.build(item, depth + 1) for item in node.value]
        if isinstance(node, ScalarNode) and tag in ("str", "timestamp", "merge", "value"):
            return node.value
        if isinstance(node, ScalarNode) and tag in ("null", "bool", "int", "float"):
            return self._scalars.construct_object(node)
        raise Unreadable(f"it is ambiguous: a tag on line {node.start_mark.line + 1} has no plain meaning")

    def _mapping(self, node: MappingNode, depth: int) -> dict[str, Any]:
        for key, _ in node.value:
            self.build(key, depth)
            if not isinstance(key, ScalarNode) or (key.value == "<<") != (key.tag == _TAG + "merge"):
                raise Unreadable(f"it is ambiguous: the key on line {key.start_mark.line + 1} is not plain")
        found: dict[str, Any] = {}
        for name, inner in _unique_keys((key.value, value) for key, value in node.value).items():
            value = self.build(inner, depth)
            if name == "<<":
                _merge(found, value if isinstance(value, list) else [value])
            else:
                found[name] = value
        return found


def _merge(found: dict[str, Any], sources: list[Any]) -> None:
    """Apply a `<<` key. All parsers let a later key override a merged one, but they differ on an earlier key."""
    for source in sources:
        if not isinstance(source, dict):
            raise Unreadable("it merges something that is no mapping")
        for key, value in source.items():
            if found.setdefault(key, value) != value:
                raise Unreadable(f"it is ambiguous: '<<' gives the key '{key[:60]}' a second value")
