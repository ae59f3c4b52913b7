"""How every dialect's conversation is read: entry by entry, as text, with each fault's place."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any, TypeVar

import msgspec

from protocol.errors import shown
from protocol.request import Message
from router.contract.field import Invalid, Values

T = TypeVar("T")
Pieces = Iterator[Message | str]  # of one entry, with the name of anything in it that is left out
MAX_FAULTS = 20  # named in one error
TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}


def read_entries(given: Sequence[T], read: Callable[[T], Pieces]) -> Values:
    pieces: list[Message | str] = []
    faults = []
    for index, entry in enumerate(given):
        try:
            pieces += read(entry)
        except Invalid as fault:
            faults.append(f"at [{index}]: {fault}")
    if faults:
        raise Invalid("; ".join(faults[:MAX_FAULTS]))
    if not (messages := tuple(piece for piece in pieces if isinstance(piece, Message))):
        raise Invalid("must hold at least one message")
    return {"messages": messages, "ignored": [p for p in pieces if isinstance(p, str)]}


def read_turns(given: Sequence[T], read: Callable[[T], Pieces]) -> Values:
    """For blocks and items. Templates want a turn's reasoning, text and calls in one message."""
    values = read_entries(given, read)
    turns: list[Message] = []
    for role, group in groupby(values["messages"], lambda message: message.role):
        run = list(group)
        turns += run if role == "tool" else [_joined(run)]
    return values | {"messages": tuple(turns)}


def _joined(run: list[Message]) -> Message:
    return Message(
        role=run[0].role,
        content=join_lines(piece.content for piece in run),
        reasoning=join_lines(piece.reasoning for piece in run) or None,
        tool_calls=tuple(call for piece in run for call in piece.tool_calls),
    )


def join_lines(texts: Iterable[str | None]) -> str:
    return "\n".join(filter(None, texts))


def part_text(part: Any, keys: dict[str, str] = TEXT_PARTS) -> str:
    """The text of one of OpenAI's content parts. `keys` says where each type has it."""
    if part.type not in keys:
        raise Invalid(f"only text is served; got a part of type {shown(part.type)}")
    if (text := getattr(part, keys[part.type])) is None:
        raise Invalid(f"a part of type {shown(part.type)} needs `{keys[part.type]}`")
    return text


def arguments_text(arguments: str | dict[str, Any] | None) -> str:
    if isinstance(arguments, dict):
        return msgspec.json.format(msgspec.json.encode(arguments), indent=0).decode()
    return arguments or ""
