"""Llama 3: a bare `{"name": ..., "parameters": ...}`, perhaps after `<|python_tag|>`."""

from postprocess.formats.json_calls import read_objects
from postprocess.formats.spec import ToolFormat
from postprocess.reader import Reader, Reading


def read_calls(reader: Reader) -> Reading[None]:
    yield from reader.accept("<|python_tag|>")
    yield from read_objects(reader)


LLAMA3 = ToolFormat(
    sign=r'<\|end_header_id\|>\s*\{"name": "\w+", "parameters"',
    openers=("<|python_tag|>",),
    first_openers=("{",),
    read_calls=read_calls,
    head='{"name": "%s", "parameters": ',
    between="; ",
    prose=r"\s*[^\s{](?s:.*)",
)
