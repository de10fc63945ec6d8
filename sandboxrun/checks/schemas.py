"""Validation against a JSON Schema. A reference can only point into the schema itself, so nothing is fetched."""

import json
from collections.abc import Iterator
from itertools import islice
from typing import Any

from jsonschema import Draft202012Validator, SchemaError
from jsonschema.validators import validator_for
from referencing import Registry
from referencing.exceptions import Unresolvable

from sandboxrun.checks.reading import Unreadable

_MAX_ERRORS = 10
_NAME_ONLY_KEYS = ("required", "additionalProperties", "dependentRequired")  # other messages quote the value


def schema_faults(schema: Any, document: Any) -> Iterator[str]:
    schema = json.loads(json.dumps(schema, default=str))  # a policy's lists are tuples
    if not isinstance(schema, dict):
        raise Unreadable("its schema is no mapping")
    try:
        kind = validator_for(schema, Draft202012Validator)
        kind.check_schema(schema)
        for error in islice(kind(schema, registry=Registry()).iter_errors(document), _MAX_ERRORS):
            rule = f"must satisfy {error.validator}: {json.dumps(error.validator_value)}"
            yield f"{error.json_path}: {error.message if error.validator in _NAME_ONLY_KEYS else rule}"[:300]
    except SchemaError as error:
        raise Unreadable(f"its schema is not valid at {error.json_path}: {error.message[:200]}") from None
    except Unresolvable as error:
        raise Unreadable(f"its schema refers to {error.ref}, which is not inside it; use $defs") from None
