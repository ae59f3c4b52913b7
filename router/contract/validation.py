"""From a body to a frozen request, and everything that is wrong with it."""

import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from msgspec import Struct, structs

from protocol.errors import Problem, shown
from protocol.request import Chat, Message, Params, Request
from router.contract.field import Field, Invalid, Served, Values, unknown_keys
from router.contract.limits import MAX_LOGPROB_ENTRIES, MAX_SEQUENCES
from router.errors import ApiError

ENABLE_THINKING = "chat_template_kwargs.enable_thinking"  # as postprocess names it when ignored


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
    given_tools: Sequence[Any] = ()  # these two as they came, for an answer that repeats them
    given_choice: Any = None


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

    def add(self, *problems: Problem) -> None:
        """Record each under the name that the client used for that value."""
        for problem in problems:
            key = "prompts" if problem.param == "prompt" else problem.param
            self.problems.append(Problem(self.sources.get(key, problem.param), problem.message))

    def raise_problems(self) -> None:
        if self.problems:
            order = {row.name: index for index, row in enumerate(self.fields)}
            raise ApiError.invalid(sorted(self.problems, key=lambda p: order.get(p.param, -1)))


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
        if "." in key and raw is not None:  # it is no spelling of a nested key
            checked.ignored.append(key)
        elif key not in parents or raw is None:
            flat[key] = raw
        elif isinstance(raw, dict):
            flat.update({f"{key}.{inner}": item for inner, item in raw.items()})
        else:
            checked.problems.append(Problem(key, f"must be an object; got {shown(raw)}"))
    return {key: raw for key, raw in flat.items() if raw is not None}


def _read(row: Field, raw: Any, served: Served, checked: Checked) -> None:
    if row.status == "inert" or raw in row.harmless:
        return
    if row.always_refused:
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
    yield from _tool_conflicts(checked.values, "tools" in broken)


def _tool_conflicts(values: Values, tools_are_broken: bool) -> Iterator[tuple[str, str]]:
    names = [tool.name for tool in values.get("tools", ())]
    named, allowed = values.get("named_tool"), values.get("allowed_tools", set(names))
    if twice := sorted({name for name in names if names.count(name) > 1}):
        yield "tools", f"names must differ; got {shown(twice)} more than once"
    if tools_are_broken:
        return
    if named not in (None, *names):
        yield "named_tool", f"must name one of tools, {shown(names)}; got {shown(named)}"
    elif unknown := sorted(allowed.difference(names)):
        yield "allowed_tools", f"allows {shown(unknown)}, which tools does not hold"
    elif values.get("tool_choice") == "required" and not allowed:
        yield "tool_choice", f"requires a call, and {'allows none' if names else 'tools is empty'}"


def _assemble(checked: Checked, defaults: Values) -> None:
    """Deal the values out by name. One that nothing takes is reported as ignored, never lost."""
    values = defaults | checked.values
    if (allowed := values.pop("allowed_tools", None)) is not None:
        values["tools"] = tuple(tool for tool in values.get("tools", ()) if tool.name in allowed)
    if not values.get("tools"):
        values.pop("tool_choice", None), values.pop("named_tool", None)
    if values.get("logprobs") is not None:
        values["logprobs"] = values.pop("top_logprobs", values["logprobs"])
    if values.get("echo"):  # the echoed tokens have logprobs when the new ones do
        counts = [values.get("logprobs"), values.get("prompt_logprobs")]
        values["prompt_logprobs"] = max((c for c in counts if c is not None), default=None)
    # These two have another spelling inside a value. Where it differs it holds, and they are left.
    constraint, pattern = values.get("constraint"), values.get("whitespace_pattern")
    if constraint and pattern is not None and constraint.whitespace_pattern in (None, pattern):
        values["constraint"] = structs.replace(constraint, whitespace_pattern=pattern)
        del values["whitespace_pattern"]
    variables = values.get("chat_template_kwargs", {})
    if ENABLE_THINKING in values and variables.get("enable_thinking", True):
        values["chat_template_kwargs"] = {
            "enable_thinking": values.pop(ENABLE_THINKING)
        } | variables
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
    asking = (key for key in values if checked.values.get(key) not in (None, 0, (), {}))
    checked.ignored += [checked.sources[key] for key in asking]
