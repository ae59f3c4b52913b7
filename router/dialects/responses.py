"""`/v1/responses`, stateless: its items and their events."""

import itertools
from collections.abc import Iterable, Iterator

import msgspec

from protocol.messages import Candidate, Logprob
from router.dialects.blocks import Block, BlockDialect
from router.dialects.responses_request import FIELDS, full_name, offered
from router.dialects.route import Json
from router.errors import ApiError

# An item's type: the prefix of its id, the stem of its events, and the key of its text.
ITEMS = {
    "reasoning": ("rs", "reasoning_text", "text"),
    "message": ("msg", "output_text", "text"),
    "function_call": ("fc", "function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc", "custom_tool_call_input", "input"),
}


class FreeText(msgspec.Struct):
    """The arguments of a custom tool's function."""

    input: str


class Responses(BlockDialect):
    path = "/v1/responses"
    summary = "Answer a conversation, in OpenAI's Responses API. Nothing is stored."
    example = {"input": "Hello", "max_output_tokens": 8}
    fields = FIELDS

    def __post_init__(self) -> None:
        super().__post_init__()
        tools = offered(self.options.given_tools)
        self._tools = {full_name(n, t.name): (n, t) for n, t in tools if t.name}
        self._items: list[Json] = []
        self._numbers = itertools.count()

    def write(self, events: Iterable[Json]) -> bytes:
        return super().write(each | {"sequence_number": next(self._numbers)} for each in events)

    def opening(self) -> bytes:
        kinds = ("response.created", "response.in_progress")
        return self.write({"type": kind, "response": self.answer()} for kind in kinds)

    def opened(self, block: Block) -> Iterator[Json]:
        kind = {"reasoning": "reasoning", "text": "message"}.get(block.kind)
        keys: Json = {"content": []} | ({"role": "assistant"} if kind == "message" else {})
        if kind == "reasoning":
            keys["summary"] = []
        elif kind is None:
            namespace, tool = self._tools[block.name]
            kind = "custom_tool_call" if tool.type == "custom" else "function_call"
            keys = {"call_id": f"call_{self.stable_id(block.index)}", "name": tool.name}
            keys |= {ITEMS[kind][2]: ""} | ({"namespace": namespace} if namespace else {})
        item = {"id": f"{ITEMS[kind][0]}_{self.stable_id(block.index)}", "type": kind}
        self._items.append(item := item | keys | {"status": "in_progress"})
        yield {"type": "response.output_item.added", "output_index": block.index, "item": item}
        if block.kind != "call":
            yield self._event("content_part.added", block, part=self._part(block))

    def grown(self, block: Block, piece: str, logprobs: list[Logprob]) -> Iterator[Json]:
        if (kind := self._items[-1]["type"]) != "custom_tool_call":  # that one is JSON so far
            scores = {"logprobs": _scores(logprobs)} if kind == "message" else {}
            yield self._event(f"{ITEMS[kind][1]}.delta", block, delta=piece, **scores)

    def closed(self, block: Block) -> Iterator[Json]:
        item, text = self._items[-1], block.text
        _, stem, key = ITEMS[item["type"]]
        if item["type"] == "custom_tool_call":
            text = _free_text(text)
            yield self._event(f"{stem}.delta", block, delta=text)
        if block.kind == "call":
            item[key] = text
            yield self._event(f"{stem}.done", block, name=item["name"], **{key: text})
        else:
            item["content"] = [part := self._part(block)]
            scores = {"logprobs": part["logprobs"]} if block.kind == "text" else {}
            yield self._event(f"{stem}.done", block, text=text, **scores)
            yield self._event("content_part.done", block, part=part)
        item["status"] = "incomplete" if self.finish_reason == "length" else "completed"
        yield {"type": "response.output_item.done", "output_index": block.index, "item": item}

    def closing(self) -> bytes:
        answer = self.answer()
        return self.write([{"type": f"response.{answer['status']}", "response": answer}])

    def failure(self, error: ApiError) -> bytes:
        """Agents read `response.failed`; the SDK raises only for an event with an `error` key."""
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        cause = {"code": code, "message": error.message}
        failed = self.answer() | {"status": "failed", "error": cause}
        last = {"type": "error", **cause, "param": None, **error.body()}
        return self.write([{"type": "response.failed", "response": failed}, last])

    def answer(self) -> Json:
        status = {None: "in_progress", "length": "incomplete"}.get(self.finish_reason, "completed")
        given, cut_off = self.checked.values.get, {"reason": "max_output_tokens"}
        usage = {
            "input_tokens": self.prompt_tokens,
            "input_tokens_details": {"cached_tokens": self.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": self.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": self.reasoning_tokens},
            "total_tokens": self.prompt_tokens + self.completion_tokens,
        }
        return {
            "id": f"resp_{self.request_id}",
            "object": "response",
            "created_at": self.created,
            "model": self.model,
            "status": status,
            "error": None,
            "incomplete_details": cut_off if status == "incomplete" else None,
            "output": self._items,
            "usage": usage if self.finish_reason else None,
            "instructions": given("system"),
            "max_output_tokens": self.params.max_tokens,
            "temperature": self.params.temperature,
            "top_p": self.params.top_p,
            "tools": self.options.given_tools,
            "tool_choice": self.options.given_choice or given("tool_choice", "auto"),
            "parallel_tool_calls": given("parallel_tool_calls", True),
            "store": False,
        }

    def _event(self, kind: str, block: Block, **keys: object) -> Json:
        place = {"item_id": self._items[-1]["id"], "output_index": block.index}
        part = {} if block.kind == "call" else {"content_index": 0}
        return {"type": f"response.{kind}", **place, **part, **keys}

    def _part(self, block: Block) -> Json:
        if block.kind == "reasoning":
            return {"type": "reasoning_text", "text": block.text}
        scores = _scores(block.logprobs)
        return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": scores}


def _free_text(arguments: str) -> str:
    """What a model wrote in any other shape, or cut off, is passed on as it is."""
    try:
        return msgspec.json.decode(arguments, type=FreeText).input
    except (msgspec.DecodeError, RecursionError):
        return arguments


def _scores(logprobs: list[Logprob]) -> list[Json]:
    def score(token: Candidate) -> Json:
        data = token.data or b""
        text = data.decode(errors="backslashreplace")
        return {"token": text, "logprob": token.logprob, "bytes": list(data)}

    return [score(each.token) | {"top_logprobs": list(map(score, each.top))} for each in logprobs]
