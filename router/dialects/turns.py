"""Reading a conversation that comes as typed blocks or items, as Responses and Messages send it."""

from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from typing import Any, TypeVar

from protocol.request import Message
from router.contract.field import Invalid, Values
from router.contract.validation import Checked

T = TypeVar("T")
MAX_FAULTS = 20  # named in one error


def read_turns(given: Sequence[T], read: Callable[[T], Iterable[Message | str]]) -> Values:
    """`read` gives the pieces of one entry, and the name of anything in it that is left out."""
    pieces: list[Message | str] = []
    faults = []
    for index, entry in enumerate(given):
        try:
            pieces += read(entry)
        except Invalid as fault:
            faults.append(f"at [{index}]: {fault}")
    if faults:
        raise Invalid("; ".join(faults[:MAX_FAULTS]))
    messages: list[Message] = []
    for role, group in groupby((p for p in pieces if isinstance(p, Message)), lambda m: m.role):
        run = list(group)
        messages += run if role == "tool" else [_joined(run)]
    if not messages:
        raise Invalid("must hold at least one message")
    return {"messages": tuple(messages), "ignored": [p for p in pieces if isinstance(p, str)]}


def _joined(run: list[Message]) -> Message:
    """Templates want one message a turn, with its reasoning, text and calls together."""
    return Message(
        role=run[0].role,
        content="\n".join(piece.content for piece in run if piece.content),
        reasoning="\n".join(piece.reasoning for piece in run if piece.reasoning) or None,
        tool_calls=tuple(call for piece in run for call in piece.tool_calls),
    )


def claim(checked: Checked, key: str) -> Any:
    """A value that only a dialect reads. Until it is claimed, its field counts as ignored."""
    if value := checked.values.get(key):
        checked.ignored.remove(checked.sources[key])
    return value
