"""JSON schemas as parts of a grammar, under our options rather than the schema's own."""

from dataclasses import dataclass
from typing import Any

import msgspec

from postprocess.grammars.lark import GrammarError, Lark, check_size
from protocol.errors import shown

WHITESPACE = r"[ \t\r\n]{1,16}"  # unbounded, a model can pad until `max_tokens`

_HOLD_SCHEMAS = {"items", "prefixItems", "additionalItems", "additionalProperties"}
_HOLD_SCHEMAS |= {"anyOf", "oneOf", "allOf"}
_NAME_SCHEMAS = {"properties", "patternProperties", "$defs", "definitions"}


@dataclass(frozen=True)
class JsonStyle:
    whitespace: str | None = WHITESPACE
    closed: bool = False  # objects take no properties beyond those they list
    lenient: bool = False  # a keyword that cannot be enforced is a warning, not an error


def parsed(value: Any) -> Any:
    """JSON that a client may have sent as text."""
    if not isinstance(value, str):
        return value
    check_size(len(value))
    try:
        return msgspec.json.decode(value)
    except msgspec.DecodeError as error:
        raise GrammarError(str(error)) from error


def json_schema(lark: Lark, schema: Any, style: JsonStyle) -> str:
    schema = parsed(schema)
    if isinstance(schema, bool):
        schema = {"allOf": [schema]}
    if not isinstance(schema, dict):
        raise GrammarError(f"a schema must be an object, not {shown(schema)}")
    check_size(len(msgspec.json.encode(schema)))
    options = {
        "whitespace_pattern": style.whitespace,
        "whitespace_flexible": style.whitespace is not None,
        "lenient": style.lenient,
        "coerce_one_of": style.lenient,
    }
    return lark.part(
        json_schema=(_closed(schema) if style.closed else schema) | {"x-guidance": options}
    )


def _closed(schema: Any) -> Any:
    if isinstance(schema, list):
        return [_closed(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    closed = dict(schema)
    for keyword, value in schema.items():
        if keyword in _HOLD_SCHEMAS:
            closed[keyword] = _closed(value)
        elif keyword in _NAME_SCHEMAS and isinstance(value, dict):
            closed[keyword] = {name: _closed(each) for name, each in value.items()}
    if "properties" in schema or "patternProperties" in schema:
        closed.setdefault("additionalProperties", False)
    return closed
