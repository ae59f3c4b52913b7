"""Readers of the messages and tools of a chat, as OpenAI's clients send them."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from protocol.errors import shown
from protocol.request import Message, Tool, ToolCall
from router.contract.field import Invalid, Served, Values
from router.contract.limits import MAX_MESSAGES, MAX_TOOLS

ToolName = Annotated[str, Meta(min_length=1, max_length=256)]
TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}


class ContentPart(Struct):
    type: str = "text"
    text: str | None = None
    refusal: str | None = None
    thinking: str | None = None


class CalledFunction(Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class ChatToolCall(Struct):
    function: CalledFunction
    id: str | None = None
    type: Literal["function"] | None = None


class ChatMessage(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[ContentPart | str] | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ChatToolCall] | None = None
    tool_call_id: str | None = None


class Function(Struct):
    name: ToolName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class ChatTool(Struct):
    function: Function
    type: Literal["function"] = "function"


class FunctionName(Struct):
    name: ToolName


class NamedToolChoice(Struct):
    function: FunctionName
    type: Literal["function"] = "function"


Messages = Annotated[list[ChatMessage], Meta(min_length=1, max_length=MAX_MESSAGES)]
Tools = Annotated[list[ChatTool], Meta(max_length=MAX_TOOLS)]
ToolChoice = Literal["none", "auto", "required"] | NamedToolChoice


def arguments_text(arguments: str | dict[str, Any] | None) -> str:
    if isinstance(arguments, dict):
        return msgspec.json.format(msgspec.json.encode(arguments), indent=0).decode()
    return arguments or ""


def _message(given: ChatMessage) -> Message:
    texts, thoughts = [], []
    content = given.content or given.refusal or []
    for part in [content] if isinstance(content, str) else content:
        if isinstance(part, str):
            texts.append(part)
        elif part.type in ("thinking", "reasoning"):
            thoughts.append(part.thinking or part.text or "")
        elif part.type not in TEXT_PARTS:
            raise Invalid(f"only text is served; got a part of type {shown(part.type)}")
        elif (text := getattr(part, TEXT_PARTS[part.type])) is None:
            raise Invalid(f"a part of type {shown(part.type)} needs `{TEXT_PARTS[part.type]}`")
        else:
            texts.append(text)
    return Message(
        role="system" if given.role == "developer" else given.role,
        content="\n".join(texts),
        name=given.name,
        reasoning=given.reasoning or given.reasoning_content or "\n".join(thoughts) or None,
        tool_calls=tuple(
            ToolCall(call.id or "", call.function.name, arguments_text(call.function.arguments))
            for call in given.tool_calls or ()
        ),
        tool_call_id=given.tool_call_id,
    )


def read_messages(given: list[ChatMessage], _: Served) -> Values:
    messages, faults = [], []
    for index, message in enumerate(given):
        try:
            messages.append(_message(message))
        except Invalid as fault:
            faults.append(f"at [{index}]: {fault}")
    if faults:
        raise Invalid("; ".join(faults[:20]))
    return {"messages": tuple(messages)}


def read_tools(given: list[ChatTool], _: Served) -> Values:
    functions = [tool.function for tool in given]
    tools = (Tool(f.name, f.description, f.parameters, bool(f.strict)) for f in functions)
    return {"tools": tuple(tools)}


def read_tool_choice(given: ToolChoice, _: Served) -> Values:
    if isinstance(given, str):
        return {"tool_choice": given}
    return {"tool_choice": "required", "named_tool": given.function.name}
