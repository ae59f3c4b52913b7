"""The rows of Anthropic's routes, and the readers of their content blocks and tools."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from protocol.errors import shown
from protocol.request import Constraint, Message, Tool, ToolCall
from router.contract import fields
from router.contract.conversation import ToolName
from router.contract.field import Field, Invalid, Served, Values, inert, into, refused
from router.contract.limits import MAX_MESSAGES, MAX_TOOLS
from router.contract.turns import Pieces, arguments_text, join_lines, read_turns
from router.contract.validation import ENABLE_THINKING

STATELESS = "Nothing is stored: send the whole conversation in messages."
# Such a system block changes with each request, which would defeat the prefix cache.
BILLING = "x-anthropic-billing-header"
# Claude Code sends this edit by default, and it clears nothing.
KEEP_THINKING = {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}


class ContentBlock(Struct):
    type: str
    text: str | None = None
    thinking: str | None = None
    id: str | None = None
    name: str | None = None
    input: dict[str, Any] | None = None
    tool_use_id: str | None = None
    content: "str | list[ContentBlock] | ContentBlock | None" = None
    is_error: bool | None = None
    tool_name: str | None = None
    title: str | None = None
    source: Any = None
    signature: Any = None
    cache_control: Any = None  # every prefix is cached


class Turn(Struct):
    role: Literal["system", "user", "assistant"]
    content: str | list[ContentBlock]


class MessagesTool(Struct):
    name: ToolName | None = None
    type: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None
    eager_input_streaming: Any = None  # arguments always stream as they come
    cache_control: Any = None


class MessagesToolChoice(Struct):
    type: Literal["none", "auto", "any", "tool"]
    name: ToolName | None = None
    disable_parallel_tool_use: bool | None = None


class OutputFormat(Struct):
    type: Literal["json_schema"]
    schema: dict[str, Any]


def _blocks(content: str | list[ContentBlock] | ContentBlock | None) -> list[ContentBlock]:
    if isinstance(content, str):
        return [ContentBlock("text", content)]
    return [content] if isinstance(content, ContentBlock) else content or []


def _text(block: ContentBlock) -> str:
    match block:
        case ContentBlock(type="text", text=str(text)):
            return text
        case ContentBlock(type="text"):
            raise Invalid("a block of type 'text' needs `text`")
        case ContentBlock(type="tool_reference", tool_name=str(name)):
            return name
        case ContentBlock(type="document", source={"type": "text", "data": str(text)}):
            return join_lines([block.title, text])
        case ContentBlock(type="search_result", source=str(source)):
            texts = map(_text, _blocks(block.content))
            return join_lines([block.title, source, *texts])
    raise Invalid(f"only text is served; got a block of type {shown(block.type)}")


def _system_text(content: str | list[ContentBlock]) -> str:
    """Where a proxy has joined the blocks, the billing line is only the first of the text."""
    texts = map(_text, _blocks(content))
    kept = (text.partition("\n")[2] if text.startswith(BILLING) else text for text in texts)
    return join_lines(kept)


def _pieces(turn: Turn) -> Pieces:
    if turn.role == "system":
        if text := _system_text(turn.content):
            yield Message(role="system", content=text)
        return
    for block in _blocks(turn.content or ""):
        if block.type == "thinking":
            yield Message(role=turn.role, reasoning=block.thinking)
        elif block.type == "tool_use":
            if not block.name:
                raise Invalid("a block of type 'tool_use' needs `name`")
            call = ToolCall(block.id or "", block.name, arguments_text(block.input))
            yield Message(role="assistant", tool_calls=(call,))
        elif block.type == "tool_result":
            result = "\n".join(map(_text, _blocks(block.content)))
            result = f"Error: {result}" if block.is_error else result
            yield Message(role="tool", content=result, tool_call_id=block.tool_use_id)
        elif block.type.endswith(("redacted_thinking", "_tool_use", "_tool_result")):
            yield f"messages[].content[].{block.type}"  # from turns that Anthropic's servers wrote
        else:
            yield Message(role=turn.role, content=_text(block))


def read_messages(given: list[Turn], _: Served) -> Values:
    values = read_turns(given, _pieces)
    last = values["messages"][-1]
    prefilled = last.role == "assistant" and not last.tool_calls
    return values | {"continue_final_message": True} if prefilled else values


def read_tools(given: list[MessagesTool], _: Served) -> Values:
    tools, ignored = [], []
    for index, tool in enumerate(given):
        if tool.type not in (None, "custom"):  # agents offer built-in tools unasked
            ignored.append(f"tools.{tool.type}")
        elif not tool.name:
            raise Invalid(f"at [{index}]: a tool needs its `name`")
        else:
            tools.append(Tool(tool.name, tool.description, tool.input_schema, bool(tool.strict)))
    return {"tools": tuple(tools), "ignored": ignored}


def read_tool_choice(given: MessagesToolChoice, _: Served) -> Values:
    if (given.type == "tool") != (given.name is not None):
        raise Invalid('the type "tool" and the key name go together')
    return {
        "tool_choice": "required" if given.type in ("any", "tool") else given.type,
        "named_tool": given.name,
        "parallel_tool_calls": not given.disable_parallel_tool_use,
    }


def read_thinking(kind: str, _: Served) -> Values:
    if kind == "disabled":  # the budget serves where the template has no switch
        return {"reasoning_effort": "none", "thinking_token_budget": 0}
    return {ENABLE_THINKING: True}


def output_format(param: str) -> Callable[[OutputFormat, Served], Values]:
    return lambda given, _: {"constraint": Constraint(param=param, kind="json", value=given.schema)}


# fmt: off
# What makes the prompt.
PROMPT = (
    fields.MODEL,
    Field("messages", Annotated[list[Turn], Meta(min_length=1, max_length=MAX_MESSAGES)],
          "The conversation, as text. A last `assistant` message is continued.", read_messages,
          required=True),
    Field("system", str | list[ContentBlock], "The system message.",
          lambda content, _: {"system": _system_text(content)}),
    Field("tools", Annotated[list[MessagesTool], Meta(max_length=MAX_TOOLS)],
          "Tools with an `input_schema`. Built-in tools are named as ignored.", read_tools),
    Field("tool_choice", MessagesToolChoice,
          "Whether to call a tool, or which. `any` and `tool` are enforced.", read_tool_choice),
    Field("output_config.effort", fields.Effort, "For the template, as `reasoning_effort`.",
          into("reasoning_effort")),
    Field("thinking.type", Literal["enabled", "adaptive", "between_tools", "disabled"],
          "`disabled` turns thinking off, and the others on.", read_thinking),
    *fields.TEMPLATE_INPUTS,
    refused("output_config.task_budget", "Use max_tokens and thinking.budget_tokens."),
    refused("context_management", "The server edits no conversation.",
            {}, {"edits": []}, KEEP_THINKING),
    refused("compaction", "The server compacts no conversation."),
    refused("resumption", STATELESS, {"type": "disabled"}),
    refused("mcp_servers", "The server runs no tools.", []),
    inert("cache_control", "Every prefix is cached while there is room."),
    inert("thinking.block_binding", "Thinking blocks are not signed."),
    inert("speed"),
    inert("billing_policy"),
)

# What shapes the answer alone, which a count of the prompt also takes.
SHAPE = (
    Field("thinking.budget_tokens", fields.Count, "End the reasoning after so many tokens.",
          into("thinking_token_budget")),
    Field("thinking.display", Literal["summarized", "updates", "titles", "omitted"],
          "`omitted` leaves the reasoning out. Otherwise it comes in full.",
          lambda display, _: {"include_reasoning": display != "omitted"}),
    Field("output_config.format", OutputFormat, "A JSON schema, which is enforced.",
          output_format("output_config.format")),
    Field("output_format", OutputFormat, "As `output_config.format`.",
          output_format("output_format")),
)

COUNT_FIELDS = (*PROMPT, *(inert(row.name, "It adds nothing to the prompt.") for row in SHAPE))
FIELDS = (
    *PROMPT,
    *SHAPE,
    fields.STRUCTURED_OUTPUTS,
    Field("max_tokens", Annotated[int, Meta(ge=1)],
          "A ceiling, reasoning included, clamped to the context."),
    Field("stop_sequences", fields.Stops,
          "Strings that end the answer. The first to complete wins.", fields.read_stop),
    *fields.SAMPLING,
    fields.STREAM,
    refused("container", "The server runs no tools."),
    refused("thread", STATELESS),
    *map(inert, ("metadata", "service_tier", "inference_geo", "diagnostics")),
    inert("server_timeout_minutes", "A request runs until it ends or its client leaves."),
    *(inert(name, "No request is declined, so none falls back to another model.")
      for name in ("fallbacks", "fallback_credit_token")),
)
# fmt: on
