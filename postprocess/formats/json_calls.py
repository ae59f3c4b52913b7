"""Calls as JSON objects with a name and arguments, which most formats wrap in their own way."""

from typing import Any

import msgspec

from postprocess.reader import Reader, Reading

_ARGUMENT_KEYS = ("arguments", "parameters")


def read_tagged(opener: str, closer: str | None, reader: Reader) -> Reading[None]:
    yield from reader.accept(opener)
    yield from read_objects(reader, closer)


def read_objects(reader: Reader, closer: str | None = None) -> Reading[None]:
    """One call, or several with or without a list's brackets, and then the closing tag."""
    listed = yield from reader.symbol("[")
    while (yield from _read_object(reader)):
        reader.drop()
        if (yield from reader.symbol(",", ";")):
            continue
        if listed:
            yield from reader.accept("]")
        if closer:
            yield from reader.symbol(closer)
        reader.drop()
        return


def _read_object(reader: Reader) -> Reading[bool]:
    """A call opens once it has a known name and the first brace of its arguments."""
    name, arguments, opened = None, "{}", False
    separator = yield from reader.symbol("{")
    while separator in ("{", ","):
        key = _string((yield from _read_value(reader)))
        if not (opened or key in ("name", "type", "id", *_ARGUMENT_KEYS)):
            return False
        if not (yield from reader.symbol(":")):
            return False
        yield from reader.spaces()
        if key in _ARGUMENT_KEYS and name and not opened and (yield from reader.peek("{")):
            opened = True
            if not (yield from read_arguments(reader, name)):
                return False
        else:
            value = yield from _read_value(reader)
            if key == "name" and not opened:
                name = _string(value)
                if name not in reader.parsing.tools:
                    return False
            elif key in _ARGUMENT_KEYS:  # before the name, or quoted as OpenAI's API does
                arguments = _string(value) or value
        separator = yield from reader.symbol(",", "}")
    if not opened and name and separator and isinstance(_decode(arguments), dict):
        opened = True
        reader.open_call(name)
        reader.arguments(arguments)
        reader.close_call()
    return opened


def read_arguments(reader: Reader, name: str) -> Reading[bool]:
    """Open a call, and stream the JSON object that comes next as its arguments."""
    reader.open_call(name)
    closed = yield from reader.json(reader.arguments)
    if closed:
        reader.close_call()
    return closed


def _read_value(reader: Reader) -> Reading[str]:
    parts: list[str] = []
    yield from reader.spaces()
    yield from reader.json(parts.append)
    reader.hold(value := "".join(parts))
    return value


def _decode(text: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError):
        return None


def _string(text: str) -> str | None:
    value = _decode(text)
    return value if isinstance(value, str) else None
