"""A JSON Schema for editors, from the same types that `document` reads a policy into."""

from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from sandboxrun.policy.document import fields_of
from sandboxrun.policy.schema import PolicyFile

type _Schema = dict[str, Any]
# Text is read as it was typed, so YAML's numbers and booleans are text too.
_SCALARS = {str: ["string", "number", "boolean"], int: "integer", bool: "boolean"}


def policy_schema() -> _Schema:
    definitions: _Schema = {}
    top = _struct(PolicyFile, definitions) | {"type": "object"}
    dialect = "https://json-schema.org/draft/2020-12/schema"
    return {"$schema": dialect, "title": "sandboxrun policy", **top, "$defs": definitions}


def _describe(kind: Any, definitions: _Schema) -> _Schema:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Annotated or (origin in (Union, UnionType) and NoneType in arguments):
        return _describe(arguments[0], definitions)
    if origin in (Union, UnionType):
        return {"anyOf": [_describe(argument, definitions) for argument in arguments]}
    if origin is Literal:
        return {"enum": [*arguments, *[False] * ("off" in arguments)]}  # YAML 1.1 reads a bare `off` as false
    if origin is tuple:
        item = _describe(arguments[0], definitions)
        return {"anyOf": [{"type": ["array", "null"], "items": item}, item]}
    if origin is dict:
        return {"type": ["object", "null"], "additionalProperties": _describe(arguments[1], definitions)}
    if fields_of(kind):
        definitions[kind.__name__] = _struct(kind, definitions)
        return {"$ref": f"#/$defs/{kind.__name__}"}
    return {} if kind is Any else {"type": _SCALARS[kind]}


def _struct(kind: Any, definitions: _Schema) -> _Schema:
    fields = fields_of(kind)
    required = [name for name, field in fields.items() if field.is_required]
    return {
        "type": "object" if required else ["object", "null"],
        "properties": {name: _describe(field.kind, definitions) for name, field in fields.items()},
        "additionalProperties": False,
    } | ({"required": required} if required else {})
