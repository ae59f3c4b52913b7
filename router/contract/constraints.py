"""Readers that turn every spelling of a structured output into the one `Constraint`."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field, structs

from protocol.request import Constraint
from router.contract.field import Invalid, Served, Values

Schema = dict[str, Any]
Choices = Annotated[list[str], Meta(min_length=1)]
KINDS = ("json", "json_object", "regex", "choice", "grammar", "structural_tag")


class StructuredOutputs(Struct):
    json: Schema | str | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: Choices | None = None
    grammar: str | None = None
    structural_tag: Schema | str | None = None
    disable_any_whitespace: bool | None = None
    disable_additional_properties: bool | None = None
    whitespace_pattern: str | None = None


class JsonSchema(Struct):
    schema: Schema
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # a schema is always enforced in full


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema", "structural_tag"]
    json_schema: JsonSchema | None = None
    structures: list[Any] | None = None
    triggers: list[str] | None = None
    tag_format: Schema | None = field(default=None, name="format")


def read_structured_outputs(given: StructuredOutputs, _: Served) -> Values:
    options = {k: v for k, v in structs.asdict(given).items() if v is not None and v is not False}
    kinds: list[Any] = [kind for kind in KINDS if kind in options]
    if len(kinds) != 1:
        got = " and ".join(kinds) or "none"
        raise Invalid(f"must hold exactly one of {', '.join(KINDS)}; got {got}")
    value = options.pop(kinds[0])
    constraint = Constraint(param="structured_outputs", kind=kinds[0], value=value, **options)
    return {"constraint": constraint}


def read_response_format(given: ResponseFormat, _: Served) -> Values:
    if (given.type == "json_schema") != (given.json_schema is not None):
        raise Invalid('the type "json_schema" and the key json_schema go together')
    value: Any = given.json_schema and given.json_schema.schema
    tag = {"format": given.tag_format, "structures": given.structures, "triggers": given.triggers}
    if given.type == "structural_tag":  # `format` is the newer form of the other two
        keys = ["format"] if given.tag_format else ["structures", "triggers"]
        value = {"type": given.type} | {key: tag.pop(key) for key in keys}
    values: Values = {"ignored": [f"response_format.{key}" for key in tag if tag[key]]}
    if given.type != "text":
        kind: Any = given.type.removesuffix("_schema")
        values["constraint"] = Constraint(param="response_format", kind=kind, value=value)
    return values


def guided(param: str, kind: Any) -> Callable[[Any, Served], Values]:
    return lambda value, _: {"constraint": Constraint(param=param, kind=kind, value=value)}
