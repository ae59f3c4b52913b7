"""Turns a chat into prompt text, making up for what the model's template cannot show."""

import hashlib
import json
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from postprocess.formats import Formats
from postprocess.templates import Template
from protocol.request import Chat, Message, Tool, ToolCall

Json = dict[str, Any]

_CONTINUE_HERE = "\ue000continue\ue000"  # private-use characters, which no template treats apart
# Small models copy any tag but the calls' own, and call again unless a result tells them not to.
_TOOL_GUIDE = """You have access to the following tools:
<tools>{tools}</tools>

When a question needs a tool, reply with only the call, in this format:
{example}
When it needs none, or you already have the result, answer in plain text."""
_AFTER_RESULTS = (
    "Do not repeat that call. Tell me the answer in plain text, unless you need another tool."
)


class Abilities:
    """What a template can show, found by rendering small chats and looking for their words."""

    def __init__(self, template: Template) -> None:
        self._template = template
        tool = Tool("probe_tool", "Probes.", {"type": "object", "properties": {}})
        question = Message(role="user", content="probe_question")

        def exchange(*ids: str, **said: str) -> list[Message]:
            calls = tuple(ToolCall(id, f"probe_call_{id}", '{"a": "b"}') for id in ids)
            results = [Message(role="tool", content=f"result_{id}", tool_call_id=id) for id in ids]
            return [question, Message(role="assistant", tool_calls=calls, **said), *results]

        one, two = "a" * 9, "b" * 9
        offer, history = self._try([question], tool), self._try(exchange(one), tool)
        self.sample = offer + history
        rule = Message(role="system", content="probe_rule")
        self.system = rule.content in self._try([rule, question])
        later = [question, Message(role="assistant", content="Yes"), rule, question]
        self.later_system = rule.content in self._try(later) + self._try(later, tool)
        self.tools = tool.name in offer
        self.bare_tools = tool.name in self._try([question], Tool(tool.name))
        self.calls = f"probe_call_{one}" in history and f"result_{one}" in history
        self.parallel_calls = f"probe_call_{two}" in self._try(exchange(one, two), tool)
        self.any_call_id = bool(self._try(exchange("call_0"), tool))
        self.text_with_reasoning = bool(self._try(exchange(one, content="a", reasoning="b"), tool))

    def _try(self, messages: list[Message], *tools: Tool) -> str:
        try:
            return self._template.render(_variables(messages, tools, True))
        except Exception:  # a template refuses by raising anything at all
            return ""


class Conversation:
    """One template, ready for any chat."""

    def __init__(self, template: Template) -> None:
        self.template = template
        self.can = Abilities(template)

    def render(self, chat: Chat, formats: Formats, variables: Json) -> str:
        messages = list(chat.messages)
        if chat.continue_final_message:
            last = messages[-1]
            messages[-1] = replace(last, content=f"{last.content}{_CONTINUE_HERE} ")
        if not self.can.later_system:
            messages = _one_system_message(messages)
        if self.can.calls and formats.template_agrees:
            messages = self._reshape_calls(messages)
        else:
            messages = _calls_as_text(messages, formats)

        tools = list(chat.tools) if chat.tool_choice != "none" else []
        if tools and not (self.can.tools and formats.template_agrees):
            messages, tools = self._describe_tools(messages, tools, formats), []
        if not self.can.bare_tools:
            nothing = {"type": "object", "properties": {}}
            tools = [Tool(t.name, t.description or "", t.parameters or nothing) for t in tools]

        variables = variables | _variables(messages, tools, chat.add_generation_prompt)
        text = self.template.render(variables)
        if not chat.continue_final_message:
            return text
        text, found, rest = text.rpartition(_CONTINUE_HERE)
        if not found:
            raise ValueError("it leaves out the final message, so that cannot be continued")
        return text if rest.startswith(" ") else text.rstrip()  # where the template trims, so do we

    def _reshape_calls(self, messages: list[Message]) -> list[Message]:
        if not self.can.parallel_calls:
            messages = _one_call_per_turn(messages)
        if not self.can.any_call_id:
            messages = [_with_short_ids(message) for message in messages]
        if not self.can.text_with_reasoning:
            messages = [
                replace(m, content="", reasoning=f"{m.reasoning}\n\n{m.content}")
                if m.tool_calls and m.content and m.reasoning
                else m
                for m in messages
            ]
        return messages

    def _describe_tools(
        self, messages: list[Message], tools: list[Tool], formats: Formats
    ) -> list[Message]:
        # After a schema that opens with `properties`, small models wrap their arguments in it.
        tools = [
            replace(t, parameters=t.parameters and {"type": "object"} | t.parameters) for t in tools
        ]
        guide = _TOOL_GUIDE.format(
            tools=json.dumps([_tool(tool) for tool in tools], ensure_ascii=False),
            example=formats.tools.write([("function_name", {"argument_name": "value"})]),
        )
        first = messages[0]
        if first.role == "system":
            content = f"{first.content}\n\n{guide}"
        elif self.can.system:
            return [Message(role="system", content=guide), *messages]
        else:
            content = f"{guide}\n\n{first.content}"
        return [replace(first, content=content), *messages[1:]]


def _one_system_message(messages: list[Message]) -> list[Message]:
    """Later ones join a neighbour that is not the assistant's, so that roles still alternate."""
    joined: list[Message] = []
    for message in messages:
        before = joined[-1] if joined else None
        if before and before.role != "assistant" and message.role == "system":
            kept = before
        elif before and len(joined) > 1 and before.role == "system" and message.role != "assistant":
            kept = message
        else:
            joined.append(message)
            continue
        joined[-1] = replace(kept, content=f"{before.content}\n\n{message.content}")
    return [
        replace(message, role="user") if place and message.role == "system" else message
        for place, message in enumerate(joined)
    ]


def _calls_as_text(messages: list[Message], formats: Formats) -> list[Message]:
    """Calls as the model writes them, and each run of results as one user message."""
    plain: list[Message] = []
    results: list[str] = []
    names: dict[str | None, str] = {}
    for place, message in enumerate(messages, 1):
        if message.role == "tool":
            name = names.get(message.tool_call_id, "the call")
            results.append(f"Result of {name}: {message.content}")
            if place == len(messages) or messages[place].role != "tool":
                plain.append(Message(role="user", content="\n\n".join([*results, _AFTER_RESULTS])))
                results = []
        elif message.tool_calls:
            names = {call.id: call.name for call in message.tool_calls}
            calls = formats.tools.write((c.name, _arguments(c)) for c in message.tool_calls)
            content = f"{message.content}\n{calls}" if message.content else calls
            plain.append(replace(message, content=content, tool_calls=()))
        else:
            plain.append(message)
    return plain


def _one_call_per_turn(messages: list[Message]) -> list[Message]:
    """Parallel calls as a series, each moved to just before its result."""
    series: list[Message] = []
    waiting: list[ToolCall] = []
    turn = None  # the message that made the waiting calls, until its text has been shown

    def show(call: ToolCall) -> None:
        nonlocal turn
        waiting.remove(call)
        series.append(replace(turn or Message(role="assistant"), tool_calls=(call,)))
        turn = None

    for message in [*messages, None]:
        if message is None or message.role != "tool":
            while waiting:
                show(waiting[0])
        elif waiting:
            show(next((call for call in waiting if call.id == message.tool_call_id), waiting[0]))
        if message and message.tool_calls:
            turn, waiting = message, list(message.tool_calls)
        elif message:
            series.append(message)
    return series


def _with_short_ids(message: Message) -> Message:
    """Mistral's templates demand ids of nine letters and digits."""

    def short(id: str) -> str:
        fits = len(id) == 9 and id.isascii() and id.isalnum()
        return id if fits else hashlib.sha256(id.encode()).hexdigest()[:9]

    calls = tuple(ToolCall(short(c.id), c.name, c.arguments) for c in message.tool_calls)
    result_id = short(message.tool_call_id or "") if message.role == "tool" else None
    return replace(message, tool_calls=calls, tool_call_id=result_id)


def _variables(messages: list[Message], tools: Sequence[Tool], add_generation_prompt: bool) -> Json:
    return {
        "messages": [_message(message) for message in messages],
        "tools": [_tool(tool) for tool in tools] or None,
        "add_generation_prompt": add_generation_prompt,
    }


def _message(message: Message) -> Json:
    """Templates test for keys, so those without a value are left out."""
    calls = [
        {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": _arguments(c)}}
        for c in message.tool_calls
    ]
    optional = {"name": message.name, "tool_calls": calls, "tool_call_id": message.tool_call_id}
    optional |= dict.fromkeys(("reasoning_content", "thinking", "reasoning"), message.reasoning)
    return {"role": message.role, "content": message.content} | {
        key: value for key, value in optional.items() if value
    }


def _tool(tool: Tool) -> Json:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", "function": {k: v for k, v in function.items() if v is not None}}


def _arguments(call: ToolCall) -> Json:
    """Templates need an object, even for a call that was cut off."""
    try:
        return msgspec.json.decode(call.arguments.strip() or "{}", type=dict)
    except (msgspec.DecodeError, RecursionError):
        return {"unparsed": call.arguments}
