"""The grammar of a whole answer: its reasoning, and then content or tool calls."""

import re
from typing import Any

import msgspec

from postprocess.formats import Formats
from postprocess.formats.spec import ToolFormat
from postprocess.grammars.constraint import constrained, idle_options
from postprocess.grammars.lark import GrammarError, Guidance, Lark, check_size
from postprocess.grammars.schema import JsonStyle, json_schema
from postprocess.reader import Parsing
from protocol.errors import Problem, shown
from protocol.request import Chat, Constraint, Tool

_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}
_KEYWORD = re.compile(r'"([^"]+)"|\b(oneOf|format)\b')


class AnswerGrammar:
    """Each schema is compiled alone first, so that a problem names its own field and tool."""

    def __init__(self, guidance: Guidance, problems: list[Problem], ignored: list[str]) -> None:
        self._guidance, self._problems, self._ignored = guidance, problems, ignored
        self._lark = Lark(guidance)

    def build(
        self, constraint: Constraint | None, chat: Chat | None, formats: Formats, parsing: Parsing
    ) -> str | None:
        known_problems = len(self._problems)
        tools = [tool for tool in chat.tools if tool.name in parsing.tools] if chat else []
        required = bool(chat and tools and chat.tool_choice == "required")
        content = self._content(constraint) if constraint else None
        calls = self._calls(tools, formats.tools, parsing.parallel) if tools else None
        if len(self._problems) > known_problems:
            return None

        lark, spelling = self._lark, formats.tools
        thinking = formats.reasoning if parsing.reasoning != "no" else None
        answer = lark.markup(thinking.answer if thinking else "")
        options = [f"{lark.markup(spelling.before)} {calls}"] if calls else []
        if constraint and required:
            self._ignored.append(constraint.param)  # this turn has no content
        elif content:
            options.append(f"{answer} {content}")
        elif not required:
            options.append(f"{answer} /{spelling.prose}/")
            for opener in spelling.openers:
                rest = lark.markup(spelling.before.removeprefix(opener))
                options.append(f"{answer} {lark.text_until(opener)} {rest} {calls}")
        start = " | ".join(options)
        if thinking:
            reasoning = f"{lark.tokens_until(thinking.end)} {lark.markup(thinking.gap)}"
            if parsing.reasoning == "maybe":
                reasoning = f"({lark.markup(thinking.start)} {reasoning})?"
            start = f"{reasoning} ({start})"
        try:
            return lark.build(start)[0]
        except GrammarError as error:
            param = constraint.param if constraint and not tools else "tools"
            self._problems.append(Problem(param, f"cannot be enforced: {error}"))
            return None

    def _content(self, constraint: Constraint) -> str | None:
        try:
            alone = Lark(self._guidance)
            alone.build(constrained(alone, constraint))
        except (GrammarError, RecursionError) as error:
            message = f"this {constraint.kind} constraint cannot be enforced: {error}"
            self._problems.append(Problem(constraint.param, message))
            return None
        self._ignored += idle_options(constraint)
        return constrained(self._lark, constraint)

    def _calls(self, tools: list[Tool], spelling: ToolFormat, parallel: bool) -> str | None:
        """All that follows `spelling.before`."""
        lark, options = self._lark, []
        try:
            check_size(len(msgspec.json.encode([(t.name, t.parameters) for t in tools])))
        except GrammarError as error:
            self._problems.append(Problem("tools", f"their grammar is too large: {error}"))
            return None
        for tool in tools:
            arguments = json_schema(
                lark, self._enforceable(tool), JsonStyle(lenient=not tool.strict)
            )
            head, tail = lark.markup(spelling.head % tool.name), lark.markup(spelling.tail)
            options.append(f"{head} {arguments} {tail}")
        call = lark.rule(" | ".join(options))
        more = f"({lark.markup(spelling.between)} {call})*" if parallel and spelling.between else ""
        return lark.rule(f"{call} {more} {lark.markup(spelling.after)}")

    def _enforceable(self, tool: Tool) -> dict[str, Any]:
        """A tool's schema. Unless the tool is strict, one that fails gives way to any object."""
        schema = _NO_ARGUMENTS if tool.parameters is None else {"type": "object"} | tool.parameters
        try:
            if schema["type"] != "object":
                raise GrammarError("its `type` must be `object`")
            alone = Lark(self._guidance)
            _, warnings = alone.build(
                json_schema(alone, schema, JsonStyle(lenient=not tool.strict))
            )
        except GrammarError as error:
            if tool.strict:
                message = f"the schema of {shown(tool.name)} cannot be enforced: {error}"
                self._problems.append(Problem("tools", message))
            self._ignored.append(f"tools.{tool.name}.parameters")
            return {"type": "object"}
        for warning in warnings:
            keywords = [a or b for a, b in _KEYWORD.findall(warning)] or ["parameters"]
            self._ignored += [f"tools.{tool.name}.{keyword}" for keyword in keywords]
        return schema
