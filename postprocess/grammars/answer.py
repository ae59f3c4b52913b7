"""The grammar of a whole answer: its reasoning, and then content or tool calls."""

import re
from collections.abc import Callable
from typing import Any

import msgspec

from postprocess.grammars.checker import COMPILE_SECONDS
from postprocess.grammars.constraint import constrained, idle_options
from postprocess.grammars.lark import GrammarError, Lark, check_size
from postprocess.grammars.schema import JsonStyle, json_schema
from postprocess.grammars.trial import Verdict
from postprocess.model_text import ModelText
from postprocess.reader import Parsing
from protocol.errors import Problem, shown
from protocol.request import Constraint, Tool

_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}
_KEYWORD = re.compile(r'"([^"]+)"|\b(oneOf|format)\b')  # in llguidance's warnings


class AnswerGrammar:
    """Each schema is tried alone first, so that a problem names its own field and tool."""

    def __init__(self, model: ModelText, parsing: Parsing) -> None:
        self.problems: list[Problem] = []
        self.ignored: list[str] = []
        self._model, self._parsing = model, parsing
        self._seconds_left = COMPILE_SECONDS

    def build(self, constraint: Constraint | None, tools: list[Tool], required: bool) -> str | None:
        try:
            check_size(len(msgspec.json.encode([(tool.name, tool.parameters) for tool in tools])))
            if constraint:
                alone = self._try_constraint(constraint)
                if not tools and self._parsing.reasoning == "no":
                    return alone
                if required:
                    self.ignored.append(constraint.param)  # this turn has no content
            schemas = [(tool, self._try_tool(tool)) for tool in tools]
            if self.problems:
                return None
            return self._try(lambda lark: self._answer(lark, constraint, schemas, required)).grammar
        except GrammarError as error:
            param = constraint.param if constraint and not tools else "tools"
            self.problems.append(Problem(param, f"the grammar cannot be enforced: {error}"))
            return None

    def _try(self, start: Callable[[Lark], str]) -> Verdict:
        lark = Lark(self._model.markers)
        try:
            verdict = self._model.checker.check(lark.finish(start(lark)), self._seconds_left)
        except RecursionError as error:
            raise GrammarError("it is too deeply nested to compile") from error
        self._seconds_left -= verdict.seconds
        if verdict.error is not None:
            raise GrammarError(verdict.error)
        return verdict

    def _try_constraint(self, constraint: Constraint) -> str | None:
        try:
            verdict = self._try(lambda lark: constrained(lark, constraint))
        except GrammarError as error:
            message = f"this {constraint.kind} constraint cannot be enforced: {error}"
            self.problems.append(Problem(constraint.param, message))
            return None
        self.ignored += idle_options(constraint)
        return verdict.grammar

    def _try_tool(self, tool: Tool) -> dict[str, Any]:
        """The schema to enforce. Unless the tool is strict, one that fails becomes any object."""
        schema = _NO_ARGUMENTS if tool.parameters is None else {"type": "object"} | tool.parameters
        try:
            if schema["type"] != "object":
                raise GrammarError("its `type` must be `object`")
            verdict = self._try(lambda lark: _arguments(lark, tool, schema))
        except GrammarError as error:
            if tool.strict:
                message = f"the schema of {shown(tool.name)} cannot be enforced: {error}"
                self.problems.append(Problem("tools", message))
            self.ignored.append(f"tools.{tool.name}.parameters")
            return {"type": "object"}
        for warning in verdict.warnings:
            keywords = [a or b for a, b in _KEYWORD.findall(warning)] or ["parameters"]
            self.ignored += [f"tools.{tool.name}.{keyword}" for keyword in keywords]
        return schema

    def _answer(
        self,
        lark: Lark,
        constraint: Constraint | None,
        schemas: list[tuple[Tool, dict[str, Any]]],
        required: bool,
    ) -> str:
        spelling, state = self._model.formats.tools, self._parsing.reasoning
        tags = self._model.formats.reasoning if state != "no" else None
        answer = lark.markup(tags.answer if tags else "")
        calls = self._calls(lark, schemas) if schemas else None
        options = [f"{lark.markup(spelling.before)} {calls}"] if calls else []
        if constraint and not required:
            options.append(f"{answer} {constrained(lark, constraint)}")
        elif not required:
            options.append(f"{answer} /{spelling.prose}/")
            for opener in spelling.openers:
                if spelling.before.startswith(opener):
                    rest = lark.markup(spelling.before.removeprefix(opener))
                    options.append(f"{answer} {lark.text_until(opener)} {rest} {calls}")
        body = " | ".join(options)
        if tags is None:
            return body
        reasoning = f"{lark.text_until(tags.end)} {lark.markup(tags.gap)}"
        if state == "open":
            return f"{reasoning} ({body})"
        return f"({lark.markup(tags.start)} {reasoning})? ({body})"

    def _calls(self, lark: Lark, schemas: list[tuple[Tool, dict[str, Any]]]) -> str:
        """All that follows the format's `before`."""
        spelling = self._model.formats.tools
        options = [
            f"{lark.markup(spelling.head % tool.name)} {_arguments(lark, tool, schema)}"
            for tool, schema in schemas
        ]
        call = lark.rule(f"({' | '.join(options)}) {lark.markup(spelling.tail)}")
        several = self._parsing.parallel and spelling.between
        more = f"({lark.markup(several)} {call})*" if several else ""
        return lark.rule(f"{call} {more} {lark.markup(spelling.after)}")


def _arguments(lark: Lark, tool: Tool, schema: dict[str, Any]) -> str:
    return json_schema(lark, schema, JsonStyle(lenient=not tool.strict))
