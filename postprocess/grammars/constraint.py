"""Each kind of structured output as a Lark expression."""

from postprocess.grammars.lark import GrammarError, Lark
from postprocess.grammars.schema import WHITESPACE, JsonStyle, json_schema, parsed
from postprocess.grammars.structural_tag import structural_tag
from protocol.request import Constraint

_JSON_OPTIONS = ("disable_any_whitespace", "disable_additional_properties", "whitespace_pattern")


def constrained(lark: Lark, constraint: Constraint) -> str:
    value, pattern = constraint.value, constraint.whitespace_pattern
    compact = constraint.disable_any_whitespace or pattern == ""
    style = JsonStyle(
        whitespace=None if compact else pattern or WHITESPACE,
        closed=constraint.disable_additional_properties,
    )
    match constraint.kind:
        case "json":
            return json_schema(lark, value, style)
        case "json_object":
            return json_schema(lark, {"type": "object"}, style)
        case "regex":
            return lark.regex(value)
        case "choice":
            if not value:
                raise GrammarError("it needs at least one string")
            return lark.choice(value)
        case "grammar":
            return lark.grammar(value)
        case "structural_tag":
            return structural_tag(lark, parsed(value), style)


def idle_options(constraint: Constraint) -> list[str]:
    """What a valid constraint asks for to no effect."""
    if constraint.kind in ("regex", "choice", "grammar"):
        return [name for name in _JSON_OPTIONS if getattr(constraint, name)]
    idle = []
    if constraint.disable_any_whitespace and constraint.whitespace_pattern:
        idle.append("whitespace_pattern")
    if isinstance(schema := parsed(constraint.value), dict) and "x-guidance" in schema:
        idle.append("x-guidance")
    return idle
