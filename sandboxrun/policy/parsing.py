"""Parsing a policy file with PyYAML, and turning its errors into advice for the file's author."""

from itertools import count
from typing import Any

import yaml

from sandboxrun.errors import PolicyError
from sandboxrun.policy.text import encoding_of, typo_hint

_MAX_NESTING = 100
_MAX_VALUES = 200_000


def parse(data: bytes, name: str) -> tuple[Any, ...]:
    """Return the file's only document as nested tuples of the fields of `document._Node`, with aliases expanded."""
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
    documents = [node for node in documents if node.tag != "tag:yaml.org,2002:null"]
    if len(documents) != 1:
        raise PolicyError(f"{name}:1: holds {len(documents)} YAML documents", "write one, starting with `version: 1`")
    numbers = count()

    def plain(node: yaml.Node, depth: int) -> tuple[Any, ...]:
        line, value = node.start_mark.line + 1, node.value
        if next(numbers) > _MAX_VALUES or depth > _MAX_NESTING:
            raise PolicyError(f"{name}:{line}: its nesting or its aliases go too far", "write the values out")
        if isinstance(node, yaml.MappingNode):
            return "mapping", node.tag, line, False, [(plain(k, depth + 1), plain(v, depth + 1)) for k, v in value]
        if isinstance(node, yaml.SequenceNode):
            return "sequence", node.tag, line, False, [plain(item, depth + 1) for item in value]
        return "scalar", node.tag, line, bool(getattr(node, "style", None)), value

    return plain(documents[0], 0)


def _syntax_error(text: str, name: str, error: yaml.MarkedYAMLError) -> PolicyError:
    number = error.problem_mark.line if error.problem_mark else 0
    lines = text.splitlines()
    line = "".join(lines[number : number + 1])
    hint = "check the brackets, quotes and indentation there"
    if "\t" in line:
        hint = "indent with spaces: YAML takes no tabs"
    elif typo := typo_hint("".join(lines[max(number - 1, 0) : number + 1]), takes_tabs=True):
        hint = typo
    elif "*" in line or "@" in line:
        hint = "put quotes around a value that starts with * or @"
    return PolicyError(f"{name}:{number + 1}: not valid YAML: {error.problem}", hint)
