"""Hermes and Qwen: `<tool_call>{"name": ..., "arguments": ...}</tool_call>` for each call."""

from postprocess.formats.json_calls import read_objects
from postprocess.formats.spec import ToolFormat
from postprocess.reader import Reader, Reading


def read_calls(reader: Reader) -> Reading[None]:
    yield from reader.accept("<tool_call>")
    yield from read_objects(reader, "</tool_call>")


HERMES = ToolFormat(
    sign=r'<tool_call>\s*\{"name"',
    openers=("<tool_call>",),
    markers=("</tool_call>",),
    read_calls=read_calls,
    before="<tool_call>\n",
    between="\n</tool_call>\n<tool_call>\n",
    after="\n</tool_call>",
)
