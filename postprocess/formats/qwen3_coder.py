"""Qwen3-Coder: `<function=name>` with `<parameter=key>value</parameter>` inside `<tool_call>`.

XML values are untyped, so the tool's schema says which are text. A grammar enforces schemas on
JSON alone: under one, the model writes Hermes's spelling, which is read here too.
"""

import json
from dataclasses import replace

import msgspec

from postprocess.formats.hermes import HERMES
from postprocess.formats.json_calls import read_objects
from postprocess.reader import Reader, Reading, ValueKind

_VALUE_ENDS = ("\n</parameter>", "</parameter>", "\n<parameter=", "\n</function>")
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as its template prints them


def read_calls(reader: Reader) -> Reading[None]:
    yield from reader.accept("<tool_call>")
    if not (yield from reader.symbol("<function=")):
        yield from read_objects(reader, "</tool_call>")
        return
    name = yield from reader.name()
    if name not in reader.parsing.tools or not (yield from reader.accept(">")):
        return
    reader.open_call(name)
    reader.arguments("{")
    separator = ""
    while (yield from reader.symbol("<parameter=")):
        key = yield from _collect(reader, ">")
        yield from reader.accept(">")
        yield from reader.accept("\n")
        reader.arguments(f"{separator}{_quoted(key)}: ")
        yield from _read_value(reader, reader.parsing.tools[name].get(key, "text"))
        yield from reader.symbol("</parameter>")
        reader.drop()
        separator = ", "
    if (yield from reader.accept("</function>", "</tool_call>")):
        reader.arguments("}")
        reader.close_call()
        yield from reader.symbol("</tool_call>")
    reader.drop()


def _read_value(reader: Reader, kind: ValueKind) -> Reading[None]:
    if kind == "text":
        reader.arguments('"')
        if (yield from reader.until(lambda t: reader.arguments(_quoted(t)[1:-1]), *_VALUE_ENDS)):
            reader.arguments('"')
        return
    text = yield from _collect(reader, *_VALUE_ENDS)
    value = _PYTHON_WORDS.get(text.strip(), text.strip())
    try:
        is_json = msgspec.json.decode(value) is None or kind == "json"
    except (msgspec.DecodeError, RecursionError):
        is_json = False
    reader.arguments(value if is_json else _quoted(text))


def _collect(reader: Reader, *markers: str) -> Reading[str]:
    parts: list[str] = []
    yield from reader.until(parts.append, *markers)
    return "".join(parts)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


QWEN3_CODER = replace(
    HERMES,
    sign=r"<tool_call>\s*<function=",
    openers=("<tool_call>", "<function="),  # the model often leaves out the outer tag
    read_calls=read_calls,
)
