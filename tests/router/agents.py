"""What the tests of the three conversation dialects ask for alike."""

from typing import Literal

from pydantic import BaseModel

CITY = {"type": "object", "properties": {"city": {"const": "Tromsø"}}, "required": ["city"]}
CITY |= {"additionalProperties": False}
ENDLESS = CITY | {"properties": {"city": {"const": "ø" * 300}}}  # for calls that get cut off


class Place(BaseModel):
    city: Literal["Tromsø"]


def chat_with_calls(question, *calls):
    """A chat up to the results of one turn's calls, each given as (name, arguments, result)."""
    said = {"role": "assistant", "reasoning": "Look it up.", "content": "One moment."}
    said["tool_calls"], results = [], []
    for id, (name, arguments, result) in zip("ab", calls, strict=True):
        said["tool_calls"].append({"id": id, "function": {"name": name, "arguments": arguments}})
        results.append({"role": "tool", "tool_call_id": id, "content": result})
    opening = [{"role": "system", "content": "Help."}, {"role": "user", "content": question}]
    return [*opening, said, *results]
