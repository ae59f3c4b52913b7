"""One row of the field table, and how a JSON value is read by it."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import msgspec
from msgspec import inspect

from protocol.errors import shown
from router.contract.limits import MAX_DEPTH

Values = dict[str, Any]  # under the names of `Request`, `Params`, `Chat` and `Options`


class Invalid(Exception):
    """What is wrong with a field's value, in words that read on after its name."""


@dataclass(frozen=True)
class Served:
    """What validation knows of the model."""

    vocab_size: int | None  # None while the metadata call fails
    max_logprobs: int
    has_plugins: bool
    defaults: Values

    @property
    def vocabulary(self) -> int:
        if self.vocab_size is None:
            raise Invalid("requires a tokenizer's vocabulary size, which is not known yet; retry")
        return self.vocab_size


@dataclass(frozen=True)
class Field:
    name: str  # `a.b` is the key `b` of the object `a`
    type: Any  # with its bounds: it gives the check, the error's words and the JSON schema
    about: str
    read: Callable[[Any, Served], Values] | None = None  # by default, {name: value}
    status: Literal["honoured", "refused", "inert"] = "honoured"
    harmless: tuple[Any, ...] = ()  # the values of a refused field that ask for nothing
    required: bool = False

    @cached_property
    def shape(self) -> str:
        return _describe(inspect.type_info(self.type))

    @property
    def always_refused(self) -> bool:
        """But for its harmless values. A refused row with a type is judged beside other fields."""
        return self.status == "refused" and self.type is Any

    def convert(self, raw: Any) -> Any:
        _check_portable([raw])
        try:
            value = msgspec.convert(raw, self.type, strict=False)
        except msgspec.ValidationError as error:
            cause, _, path = str(error).partition(" - at `$")
            if path:
                raise Invalid(f"at {path[:-1]}: {cause[:200]}; got {shown(raw)}") from None
            because = f" ({cause[:200]})" if isinstance(raw, dict) else ""
            raise Invalid(f"must be {self.shape}{because}; got {shown(raw)}") from None
        if type(value) is int:  # it may have come as a string
            _check_portable([value])
        return value


def refused(name: str, why: str, *harmless: Any) -> Field:
    return Field(name, Any, why, status="refused", harmless=harmless)


def inert(name: str, about: str = "Changes nothing.") -> Field:
    return Field(name, Any, about, status="inert")


def into(key: str) -> Callable[[Any, Served], Values]:
    """The reader of a field that only goes by another name."""
    return lambda value, _: {key: value}


def unknown_keys(raw: Any, value: Any, path: str) -> Iterator[str]:
    """The keys inside `raw` that its converted `value` has no place for."""
    if isinstance(value, msgspec.Struct):
        names = dict(zip(value.__struct_encode_fields__, value.__struct_fields__, strict=True))
        for key, item in raw.items():
            if key in names:
                yield from unknown_keys(item, getattr(value, names[key]), f"{path}.{key}")
            elif item is not None and key != value.__struct_config__.tag_field:
                yield f"{path}.{key}"
    elif isinstance(value, list | tuple):
        for raw_item, item in zip(raw, value, strict=True):
            if isinstance(item, msgspec.Struct):
                yield from unknown_keys(raw_item, item, f"{path}[]")


def _check_portable(items: Iterable[Any], depth: int = 0) -> None:
    """Refuse what JSON can say and a message between processes cannot."""
    for item in items:
        kind = type(item)
        if kind is int and not -(2**63) <= item < 2**63:
            raise Invalid(f"integers must fit in 64 bits; got {shown(item)}")
        if kind is dict or kind is list:
            if depth == MAX_DEPTH:
                raise Invalid(f"is nested more than {MAX_DEPTH} levels deep")
            _check_portable(item.values() if kind is dict else item, depth + 1)


def _describe(kind: inspect.Type) -> str:
    match kind:
        case inspect.Metadata():
            return _describe(kind.type)
        case inspect.UnionType():
            return " or ".join(dict.fromkeys(map(_describe, kind.types)))
        case inspect.LiteralType():
            return " or ".join(f'"{value}"' for value in kind.values)
        case inspect.IntType() | inspect.FloatType():
            noun = "an integer" if isinstance(kind, inspect.IntType) else "a number"
            return noun + _bounds(("above", kind.gt), ("at least", kind.ge), ("at most", kind.le))
        case inspect.StrType() | inspect.CollectionType():
            noun, unit = "an array", "items"
            if isinstance(kind, inspect.StrType):
                noun, unit = "a string", "characters"
            length = _bounds(("at least", kind.min_length), ("at most", kind.max_length))
            return f"{noun}{length} {unit}" if length else noun
        case inspect.BoolType():
            return "true or false"
        case inspect.AnyType():
            return "anything"
    return "an object"


def _bounds(*bounds: tuple[str, float | None]) -> str:
    words = " and ".join(f"{word} {bound}" for word, bound in bounds if bound is not None)
    return words and (f" {words}" if words.startswith("above") else f" of {words}")
