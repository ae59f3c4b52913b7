"""The rows of `/v1/responses`, and the readers of its items and tools."""

from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from protocol.errors import shown
from protocol.request import Constraint, Message, Tool, ToolCall
from router.contract import fields
from router.contract.conversation import ToolName
from router.contract.field import Field, Invalid, Served, Values, inert, into, refused
from router.contract.limits import MAX_MESSAGES, MAX_TOOLS
from router.contract.tokens import logprob_count
from router.contract.turns import TEXT_PARTS, Pieces, arguments_text, part_text, read_turns

STATELESS = "Nothing is stored: send the whole conversation in input."
LOGPROBS = "message.output_text.logprobs"
PART_KEYS = TEXT_PARTS | {"reasoning_text": "text", "summary_text": "text"}


class ItemPart(Struct):
    type: str = "input_text"
    text: str | None = None
    refusal: str | None = None
    annotations: Any = None  # these two come back in a replayed answer
    logprobs: Any = None


class Item(Struct):
    """Every kind in one, since clients leave out `type`, `id` and `status`."""

    type: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[ItemPart] | None = None
    summary: list[ItemPart] | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | dict[str, Any] | None = None
    input: str | None = None
    output: str | list[ItemPart] | None = None
    id: str | None = None
    status: str | None = None


class InputFormat(Struct, omit_defaults=True):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None


class ResponsesTool(Struct, omit_defaults=True):
    """A function, a custom tool, a namespace of those, or a built-in tool."""

    type: str
    name: ToolName | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: InputFormat | None = None
    tools: "list[ResponsesTool] | None" = None


class ChosenTool(Struct, omit_defaults=True):
    type: str
    name: ToolName | None = None
    namespace: str | None = None
    mode: Literal["auto", "required"] | None = None
    tools: "list[ChosenTool] | None" = None


class TextFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    schema: dict[str, Any] | None = None
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # a schema is always enforced in full


def full_name(namespace: str | None, name: str | None) -> str:
    """The name that the model sees."""
    if not name:
        raise Invalid("a tool or a call needs its `name`")
    return f"{namespace}.{name}" if namespace else name


def _text(content: str | list[ItemPart] | None) -> str:
    if not isinstance(content, list):
        return content or ""
    return "\n".join(part_text(part, PART_KEYS) for part in content)


def _pieces(item: Item) -> Pieces:
    match item.type:
        case "message" | None if item.role:
            role = "system" if item.role == "developer" else item.role
            yield Message(role=role, content=_text(item.content))
        case "item_reference" | None if item.id:
            raise Invalid(f"{shown(item.id)} is a reference. {STATELESS}")
        case "message" | None:
            raise Invalid("a message needs its `role`")
        case "reasoning":
            if thought := _text(item.content or item.summary):
                yield Message(role="assistant", reasoning=thought)
            if item.content and item.summary:
                yield "input[].summary"
        case "function_call" | "custom_tool_call":
            given = item.arguments if item.type == "function_call" else {"input": item.input or ""}
            name = full_name(item.namespace, item.name)
            call = ToolCall(item.call_id or "", name, arguments_text(given))
            yield Message(role="assistant", tool_calls=(call,))
        case "function_call_output" | "custom_tool_call_output":
            yield Message(role="tool", content=_text(item.output), tool_call_id=item.call_id)
        case str(kind) if kind.endswith(("_call", "_output")):  # a built-in tool's, from elsewhere
            yield f"input[].{kind}"
        case kind:
            raise Invalid(f"an item of type {shown(kind)} is not served")


def read_input(given: str | list[Item], _: Served) -> Values:
    items = [Item(role="user", content=given)] if isinstance(given, str) else given
    return read_turns(items, _pieces)


def _as_function(name: str, tool: ResponsesTool) -> Tool:
    """A custom tool takes free text. Models know only functions, so it has one argument."""
    if tool.type == "function":
        return Tool(name, tool.description, tool.parameters, bool(tool.strict))
    text, about = {"type": "string"}, tool.description or ""
    if (form := tool.format) and form.type == "grammar":
        if not (form.syntax and form.definition):
            raise Invalid(f"the format of {shown(name)} needs `syntax` and `definition`")
        if form.syntax == "regex":
            text["pattern"] = f"^(?:{form.definition})$"
        else:
            about += f"\n\n`input` must follow this grammar:\n{form.definition}"
    schema = {"type": "object", "properties": {"input": text}, "required": ["input"]}
    return Tool(name, about, schema | {"additionalProperties": False}, "pattern" in text)


def offered(tools: Iterable[ResponsesTool]) -> Iterator[tuple[str | None, ResponsesTool]]:
    """Each tool, with its namespace."""
    for tool in tools:
        if tool.type == "namespace":
            yield from ((tool.name, inner) for inner in tool.tools or ())
        else:
            yield None, tool


def read_tools(given: list[ResponsesTool], _: Served) -> Values:
    tools = []
    ignored = [
        f"tools.{tool.name}.description" for tool in given if tool.tools and tool.description
    ]
    for namespace, tool in offered(given):
        if tool.type not in ("function", "custom"):  # agents offer built-in tools unasked
            ignored.append(f"tools.{tool.type}")
            continue
        tools.append(_as_function(name := full_name(namespace, tool.name), tool))
        if tool.format and tool.format.syntax == "lark":
            ignored.append(f"tools.{name}.format")
    if len(tools) > MAX_TOOLS:
        raise Invalid(f"must hold at most {MAX_TOOLS} tools; got {len(tools)}")
    return {"tools": tuple(tools), "given_tools": given, "ignored": ignored}


def read_tool_choice(given: str | ChosenTool, _: Served) -> Values:
    if isinstance(given, str):
        return {"tool_choice": given}
    if given.type == "allowed_tools":
        entries = [entry for entry in given.tools or () if entry.type in ("function", "custom")]
        names = {full_name(entry.namespace, entry.name) for entry in entries}
        return {"tool_choice": given.mode or "auto", "allowed_tools": names, "given_choice": given}
    if given.type not in ("function", "custom"):
        raise Invalid(f"the server runs no built-in tools; got {shown(given.type)}")
    name = full_name(given.namespace, given.name)
    return {"tool_choice": "required", "named_tool": name, "given_choice": given}


def read_format(given: TextFormat, _: Served) -> Values:
    if (given.type == "json_schema") != (given.schema is not None):
        raise Invalid('the type "json_schema" and the key schema go together')
    kind: Any = given.type.removesuffix("_schema")
    constraint = Constraint(param="text.format", kind=kind, value=given.schema)
    return {} if given.type == "text" else {"constraint": constraint}


def read_include(given: list[str], _: Served) -> Values:
    ignored = {"ignored": [f"include.{name}" for name in given if name != LOGPROBS]}
    return ignored | {"logprobs": 0} if LOGPROBS in given else ignored


def read_top_logprobs(count: int, served: Served) -> Values:
    return logprob_count("top_logprobs")(count, served) | {"logprobs": 0} if count else {}


# fmt: off
FIELDS = (
    fields.MODEL,
    Field("input", str | Annotated[list[Item], Meta(min_length=1, max_length=MAX_MESSAGES)],
          "A user's message, or the whole conversation as items.", read_input, required=True),
    Field("instructions", str, "The system message.", into("system")),
    Field("max_output_tokens", Annotated[int, Meta(ge=1)],
          "A ceiling, reasoning included, clamped to the context.", into("max_tokens")),
    *fields.SAMPLING,
    *fields.STOP,
    *fields.TEMPLATE,
    fields.STREAM,
    Field("text.format", TextFormat, "`text`, `json_object` or `json_schema`.", read_format),
    fields.STRUCTURED_OUTPUTS,
    Field("tools", Annotated[list[ResponsesTool], Meta(max_length=MAX_TOOLS)],
          "Functions and custom tools, also in namespaces. Built-in tools are named as ignored.",
          read_tools),
    Field("tool_choice", Literal["none", "auto", "required"] | ChosenTool,
          "Whether to call a tool, which one, or from which `allowed_tools`.", read_tool_choice),
    fields.PARALLEL_TOOL_CALLS,
    Field("reasoning.effort", fields.Effort, "For the template. `none` turns thinking off.",
          into("reasoning_effort")),
    fields.THINKING_BUDGET,
    Field("include", list[str], f"`{LOGPROBS}` adds them. Others are named as ignored.",
          read_include),
    Field("top_logprobs", fields.CountOrAll,
          "Report logprobs, with so many alternatives, up to `max_logprobs`. -1 is all.",
          read_top_logprobs),
    Field("truncation", Literal["auto", "disabled"],
          "`auto` cuts the prompt's start, to leave room for `max_output_tokens`.",
          lambda mode, _: {"truncate_prompt_tokens": -1} if mode == "auto" else {}),
    refused("previous_response_id", STATELESS),
    refused("conversation", STATELESS),
    refused("prompt", "No prompts are stored: send instructions and input."),
    refused("background", "Nothing is stored, so nothing can be fetched later.", False),
    refused("background_options", "Nothing is stored, so nothing can be fetched later.", {}),
    refused("context_management", "The server compacts no conversation.", []),
    refused("moderation", "The server moderates nothing."),
    refused("text.verbosity", "Ask for the length in instructions.", "medium"),
    refused("reasoning.mode", "A model has one mode: use reasoning.effort.", "standard"),
    refused("reasoning.context", "The template gets all the reasoning that input holds.",
            "auto", "all_turns"),
    refused("reasoning.experimental", "No reasoning outlives its request.", {}),
    refused("prompt_cache_options.prewarm", "Send the prompt with max_output_tokens 1.", False),
    *(inert(f"prompt_cache_options.{key}", "Every prefix is cached while there is room.")
      for key in ("mode", "ttl", "comparison_response_id")),
    *(inert(f"reasoning.{key}", "The reasoning comes in full, as its item's `content`.")
      for key in ("summary", "generate_summary")),
    inert("max_tool_calls", "It counts built-in tools, which never run."),
    inert("image", "Only text is served."),
    *map(inert, ("access_programs", "storage_routing", "client_metadata")),
    *fields.INERT,
)
# fmt: on
