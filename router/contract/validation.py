"""From the bytes of a body to a frozen request, and everything that is wrong with it."""

import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec
from msgspec import Struct, structs

from protocol.errors import Problem, shown
from protocol.request import Chat, Message, Params, Request
from router.contract.field import Field, Invalid, Served, Values, unknown_keys
from router.contract.limits import MAX_BRACKETS, MAX_COMMAS, MAX_LOGPROB_ENTRIES, MAX_SEQUENCES
from router.errors import ApiError


class Options(Struct, frozen=True, kw_only=True):
    """How the answer is written. These never leave the router."""

    stream: bool = False
    include_usage: bool = False
    continuous_usage_stats: bool = False
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    return_token_strs: bool = False
    echo_message: bool = False
    include_reasoning: bool = True
    request_id: str | None = None
    token_ids: tuple[int, ...] = ()


@dataclass
class Checked:
    """A body's valid remainder, with what was wrong and what was ignored."""

    fields: Sequence[Field]
    values: Values = field(default_factory=dict)
    sources: dict[str, str] = field(default_factory=dict)  # the field that each value came from
    problems: list[Problem] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)
    request: Request = field(default_factory=Request)
    options: Options = field(default_factory=Options)

    def add(self, problem: Problem) -> None:
        """Record a problem under the name that the client used for that value."""
        key = "prompts" if problem.param == "prompt" else problem.param
        self.problems.append(Problem(self.sources.get(key, problem.param), problem.message))

    def raise_problems(self) -> None:
        order = {row.name: index for index, row in enumerate(self.fields)}
        if self.problems:
            raise ApiError.invalid(sorted(self.problems, key=lambda p: order.get(p.param, -1)))


def decode_body(data: bytes | bytearray) -> dict[str, Any]:
    if data.count(b"[") + data.count(b"{") > MAX_BRACKETS:
        raise ApiError(413, f"The body holds more than {MAX_BRACKETS} arrays and objects.")
    if data.count(b",") > MAX_COMMAS:
        raise ApiError(413, f"The body holds more than {MAX_COMMAS} values (counted by commas).")
    try:
        body = msgspec.json.decode(data.removeprefix(b"\xef\xbb\xbf"))
    except RecursionError:
        raise ApiError(400, "The body is nested too deeply.") from None
    except ValueError as error:
        hint = (
            " A lone surrogate such as \\ud83d is no character." if b"\\ud" in data.lower() else ""
        )
        raise ApiError(400, f"The body is not valid JSON: {str(error)[:200]}.{hint}") from None
    if not isinstance(body, dict):
        raise ApiError(400, f"The body must be a JSON object; got {shown(body)}.")
    return body


def validate(
    body: dict[str, Any], fields: Sequence[Field], served: Served, defaults: Values
) -> Checked:
    checked, defaults = Checked(fields), defaults | served.defaults
    given = _flatten(body, checked)
    for row in fields:
        try:
            if row.name in given:
                _read(row, given.pop(row.name), served, checked)
            elif row.required:
                raise Invalid("is required")
        except Invalid as fault:
            checked.problems.append(Problem(row.name, str(fault)))
    checked.ignored += given
    for key, message in list(_conflicts(checked, defaults)):
        checked.add(Problem(key, message))
        checked.values.pop(key, None)
    _assemble(checked, defaults | {"seed": secrets.randbits(53)})
    return checked


def check_logprob_volume(checked: Checked, prompts: list[list[int]], max_model_len: int) -> None:
    params = checked.request.params
    rooms = [max(0, max_model_len - len(prompt)) for prompt in prompts]
    ceiling = max_model_len if params.max_tokens is None else params.max_tokens
    for key, count, tokens in (
        ("logprobs", params.logprobs, sum(min(room, ceiling) for room in rooms)),
        ("prompt_logprobs", params.prompt_logprobs, sum(map(len, prompts))),
    ):
        if count and count * tokens * params.n > MAX_LOGPROB_ENTRIES:
            message = (
                f"logprobs x tokens must be at most {MAX_LOGPROB_ENTRIES}; got {count} x "
                f"{tokens * params.n}. Ask for fewer, or lower max_tokens"
            )
            checked.add(Problem(key, message))


def _flatten(body: dict[str, Any], checked: Checked) -> dict[str, Any]:
    """The keys that are not null, with those of objects that have rows of their own as `a.b`."""
    parents = {row.name.partition(".")[0] for row in checked.fields if "." in row.name}
    flat = {}
    for key, raw in body.items():
        if key not in parents or raw is None:
            flat[key] = raw
        elif isinstance(raw, dict):
            flat.update({f"{key}.{inner}": item for inner, item in raw.items()})
        else:
            checked.problems.append(Problem(key, f"must be an object; got {shown(raw)}"))
    return {key: raw for key, raw in flat.items() if raw is not None}


def _read(row: Field, raw: Any, served: Served, checked: Checked) -> None:
    if row.status == "inert" or raw in row.harmless:
        return
    if row.status == "refused" and row.type is Any:  # one with a type is judged by `_conflicts`
        raise Invalid(f"{row.about} Got {shown(raw)}")
    value = row.convert(raw)
    checked.ignored += unknown_keys(raw, value, row.name)
    values = row.read(value, served) if row.read else {row.name: value}
    checked.ignored += values.pop("ignored", ())
    for key, item in values.items():
        if key == "constraint" and key in checked.values:
            raise Invalid(f"only one constraint can apply; {checked.sources[key]} is another")
        if checked.values.get(key, item) != item:  # of two spellings, the later row's holds
            checked.ignored.append(checked.sources[key])
        checked.values[key], checked.sources[key] = item, row.name


def _conflicts(checked: Checked, defaults: Values) -> Iterator[tuple[str, str]]:
    """The rules that join two fields. One that is invalid by itself is not blamed again."""
    get, broken = checked.values.get, {problem.param for problem in checked.problems}
    n = get("n", 1)
    max_tokens = get("max_tokens", None if "max_tokens" in broken else defaults.get("max_tokens"))
    if max_tokens == 0 and not (get("echo") or get("echo_message") or "echo" in broken):
        yield "max_tokens", "must be at least 1, unless echo is true; got 0"
    if max_tokens is not None and get("min_tokens", 0) > max_tokens:
        yield "min_tokens", f"must be at most max_tokens, {max_tokens}; got {get('min_tokens')}"
    if get("best_of", n) > n and "n" not in broken:
        yield "best_of", f"must be at most n, {n}: candidates are not ranked; got {get('best_of')}"
    if (count := len(get("prompts", ()))) * n > MAX_SEQUENCES:
        yield "prompts", f"prompts x n must be at most {MAX_SEQUENCES}; got {count} x {n}"
    if get("top_logprobs") and get("logprobs") is None and "logprobs" not in broken:
        yield "top_logprobs", f"needs logprobs to be true; got {get('top_logprobs')}"
    if get("truncate_prompt_tokens") == 0:
        yield "truncate_prompt_tokens", "must be -1 or at least 1; got 0"
    if get("continue_final_message") and get("add_generation_prompt"):
        yield "continue_final_message", "cannot be true when add_generation_prompt is"
    if get("prompts") and get("messages"):
        yield "messages", "cannot be given together with prompt"
    names = [tool.name for tool in get("tools", ())]
    if twice := sorted({name for name in names if names.count(name) > 1}):
        yield "tools", f"names must differ; got {shown(twice)} more than once"
    if get("named_tool") not in (None, *names) and "tools" not in broken:
        yield (
            "named_tool",
            f"must name one of tools, {shown(names)}; got {shown(get('named_tool'))}",
        )
    elif get("tool_choice") == "required" and not names and "tools" not in broken:
        yield "tool_choice", "requires a call, and tools is empty"


def _assemble(checked: Checked, defaults: Values) -> None:
    """Deal the values out by name. One that nothing takes is reported as ignored, never lost."""
    values = defaults | checked.values
    if not values.get("tools"):
        values.pop("tool_choice", None), values.pop("named_tool", None)
    if values.get("logprobs") is not None:
        values["logprobs"] = values.pop("top_logprobs", values["logprobs"])
    if values.get("echo"):  # the echoed tokens have logprobs when the new ones do
        counts = [values.get("logprobs"), values.get("prompt_logprobs")]
        values["prompt_logprobs"] = max((c for c in counts if c is not None), default=None)
    if "whitespace_pattern" in values and "constraint" in values:
        pattern = values.pop("whitespace_pattern")
        values["constraint"] = structs.replace(values["constraint"], whitespace_pattern=pattern)
    values.pop("best_of", None)

    def take(kind: Any) -> Any:
        return kind(**{key: values.pop(key) for key in kind.__struct_fields__ if key in values})

    if "messages" in values:
        if system := values.pop("system", None):
            values["messages"] = (Message(role="system", content=system), *values["messages"])
        values.setdefault("add_generation_prompt", not values.get("continue_final_message"))
        values.setdefault("add_special_tokens", False)
        values["chat"] = take(Chat)
    values["params"] = take(Params)
    checked.request, checked.options = take(Request), take(Options)
    checked.ignored += [checked.sources[key] for key in values if checked.values.get(key)]
