"""The ways that models write tool calls and reasoning, and the choice among them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeVar

from postprocess.formats.harmony import HARMONY_CALLS, HARMONY_CHANNELS
from postprocess.formats.hermes import HERMES
from postprocess.formats.llama3 import LLAMA3
from postprocess.formats.mistral import MISTRAL, MISTRAL_ARGS
from postprocess.formats.qwen3_coder import QWEN3_CODER
from postprocess.formats.smollm2 import SMOLLM2
from postprocess.formats.spec import ReasoningFormat, ToolFormat
from postprocess.formats.think import MISTRAL_THINK, THINK
from postprocess.reader import Reader, Reading
from protocol.errors import StartupError
from protocol.settings import ModelSettings

T = TypeVar("T")

# By vLLM's names. The first whose sign shows wins; a name's first is its default.
TOOL_FORMATS: dict[str, tuple[ToolFormat, ...]] = {
    "openai": (HARMONY_CALLS,),
    "qwen3_coder": (QWEN3_CODER,),
    "qwen3_xml": (QWEN3_CODER,),
    "hermes": (HERMES,),
    "mistral": (MISTRAL, MISTRAL_ARGS),
    "llama3_json": (LLAMA3,),
    "llama4_json": (LLAMA3,),
    "smollm2": (SMOLLM2,),
}
REASONING_FORMATS: dict[str, ReasoningFormat | None] = {
    "openai_gptoss": HARMONY_CHANNELS,
    "qwen3": THINK,
    "deepseek_r1": THINK,
    "mistral": MISTRAL_THINK,
    "none": None,
}


@dataclass(frozen=True)
class Formats:
    """One model's."""

    tools: ToolFormat
    reasoning: ReasoningFormat | None
    template_agrees: bool  # if not, its own way with tools is one that we could not read

    @property
    def markers(self) -> tuple[str, ...]:
        thinking = self.reasoning.markers if self.reasoning else ()
        return *self.tools.openers, *self.tools.markers, *thinking

    def read(self, reader: Reader) -> Reading[None]:
        if self.reasoning and reader.parsing.reasoning != "no":
            yield from self.reasoning.read(self.reasoning, reader)
        if reader.parsing.tools:
            yield from self.tools.read(reader)
        else:
            reader.release()
            yield from reader.until(reader.content)


def pick_formats(settings: ModelSettings, source: str, sample: str) -> Formats:
    """By the settings, or else by a template's source and a sample of what it renders."""
    tools = [tool_format for row in TOOL_FORMATS.values() for tool_format in row]
    default = None
    if settings.tool_call_parser:
        tools = list(_row(TOOL_FORMATS, "tool_call_parser", settings.tool_call_parser))
        default = tools[0]
    found = next((each for each in tools if re.search(each.sign, sample)), default)

    if settings.reasoning_parser:
        reasoning = _row(REASONING_FORMATS, "reasoning_parser", settings.reasoning_parser)
    else:
        rows = filter(None, REASONING_FORMATS.values())
        reasoning = next((row for row in rows if row.start in source), None)
    return Formats(found or HERMES, reasoning, template_agrees=found is not None)


def _row(table: Mapping[str, T], setting: str, name: str) -> T:
    if name not in table:
        raise StartupError(f"`{setting}` is {name!r}. Known: {', '.join(sorted(table))}.")
    return table[name]
