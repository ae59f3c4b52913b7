"""Readers of the messages and tools of a chat, as OpenAI's clients send them."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from protocol.request import Message, Tool, ToolCall
from router.contract.field import Invalid, Served, Values
from router.contract.limits import MAX_MESSAGES, MAX_TOOLS
from router.contract.turns import Pieces, arguments_text, part_text, read_entries

ToolName = Annotated[str, Meta(min_length=1, max_length=256)]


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


class NamedTool(Struct):
    function: FunctionName
    type: Literal["function"] = "function"


class AllowedTools(Struct):
    tools: list[NamedTool]
    mode: Literal["auto", "required"] | None = None


class ChatToolChoice(Struct):
    type: Literal["function", "allowed_tools"] = "function"
    function: FunctionName | None = None
    allowed_tools: AllowedTools | None = None


Messages = Annotated[list[ChatMessage], Meta(min_length=1, max_length=MAX_MESSAGES)]
Tools = Annotated[list[ChatTool], Meta(max_length=MAX_TOOLS)]
ToolChoice = Literal["none", "auto", "required"] | ChatToolChoice


def _pieces(given: ChatMessage) -> Pieces:
    texts, thoughts = [], []
    content = given.content or given.refusal or []
    if given.refusal and given.refusal != content:
        yield "messages[].refusal"
    for part in [content] if isinstance(content, str) else content:
        if isinstance(part, str):
            texts.append(part)
        elif part.type in ("thinking", "reasoning"):
            thoughts.append(thought := part.thinking or part.text or "")
            if part.text and part.text != thought:
                yield "messages[].content[].text"
        else:
            texts.append(part_text(part))
    spellings = {
        "messages[].reasoning": given.reasoning,
        "messages[].reasoning_content": given.reasoning_content,
        "messages[].content[].thinking": "\n".join(thoughts),
    }
    reasoning = next(filter(None, spellings.values()), None)
    yield from (name for name, text in spellings.items() if text and text != reasoning)
    yield Message(
        role="system" if given.role == "developer" else given.role,
        content="\n".join(texts),
        name=given.name,
        reasoning=reasoning,
        tool_calls=tuple(
            ToolCall(call.id or "", call.function.name, arguments_text(call.function.arguments))
            for call in given.tool_calls or ()
        ),
        tool_call_id=given.tool_call_id,
    )


def read_messages(given: list[ChatMessage], _: Served) -> Values:
    return read_entries(given, _pieces)


def read_tools(given: list[ChatTool], _: Served) -> Values:
    functions = [tool.function for tool in given]
    tools = (Tool(f.name, f.description, f.parameters, bool(f.strict)) for f in functions)
    return {"tools": tuple(tools)}


def read_tool_choice(given: ToolChoice, _: Served) -> Values:
    match given:
        case str():
            return {"tool_choice": given}
        case ChatToolChoice("function", FunctionName(name), None):
            return {"tool_choice": "required", "named_tool": name}
        case ChatToolChoice("allowed_tools", None, AllowedTools(tools, mode)):
            names = {tool.function.name for tool in tools}
            return {"tool_choice": mode or "auto", "allowed_tools": names}
    raise Invalid(f'the type "{given.type}" needs the key {given.type}, and no other')
