"""Anthropic's `/v1/messages` and `/v1/messages/count_tokens`: content blocks, events and errors."""

import re
from collections.abc import Iterator

import msgspec

from protocol.messages import Delta, Logprob
from router.dialects.blocks import Block, BlockDialect
from router.dialects.messages_request import COUNT_FIELDS, FIELDS
from router.dialects.route import Json, Route
from router.errors import ApiError

# Agents compact their conversation when they read Anthropic's own words for this.
TOO_LONG = re.compile(
    r"this model's maximum context length is (\d+) tokens, .*? has (.*? tokens).*"
)
SIGNATURE = "unsigned"  # clients replay only the thinking blocks that have one
DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class AnthropicRoute(Route):
    @staticmethod
    def error_body(error: ApiError) -> Json:
        message = TOO_LONG.sub(
            lambda found: f"prompt is too long: {found[2]} > {int(found[1]) - 1} maximum",
            error.message,
        )
        return {"type": "error", "error": {"type": error.type, "message": message}}


class CountTokens(AnthropicRoute):
    path = "/v1/messages/count_tokens"
    summary = "The length of the prompt that `/v1/messages` would make."
    example = {"messages": [{"role": "user", "content": "Hello"}]}
    fields = COUNT_FIELDS

    async def respond(self) -> None:
        prepared = await self.prepare(count_only=True)
        await self.exchange.send_json({"input_tokens": len(prepared.prompts[0])})


class Messages(AnthropicRoute, BlockDialect):
    path = "/v1/messages"
    summary = "Answer a conversation, in Anthropic's Messages API."
    example = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 8}
    fields = FIELDS

    def events(self, index: int, delta: Delta) -> bytes:
        # The message starts no sooner, since its usage splits the prompt by what the cache held.
        start = [{"type": "message_start", "message": self.answer()}] if delta.head else []
        return self.write(start) + super().events(index, delta)

    def opened(self, block: Block) -> Iterator[Json]:
        content = self._content(block) | ({"signature": ""} if block.kind == "reasoning" else {})
        yield {"type": "content_block_start", "index": block.index, "content_block": content}

    def grown(self, block: Block, piece: str, logprobs: list[Logprob]) -> Iterator[Json]:
        kind, key = DELTAS[block.kind]
        yield _delta(block, {"type": kind, key: piece})

    def closed(self, block: Block) -> Iterator[Json]:
        if block.kind == "reasoning":
            yield _delta(block, {"type": "signature_delta", "signature": SIGNATURE})
        yield {"type": "content_block_stop", "index": block.index}

    def closing(self) -> bytes:
        last = {"type": "message_delta", "delta": self._stop(), "usage": self._usage()}
        return self.write([last, {"type": "message_stop"}])

    def failure(self, error: ApiError) -> bytes:
        return self.write([self.error_body(error)])

    def answer(self) -> Json:
        return {
            "id": f"msg_{self.request_id}",
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": [self._content(block) for block in self.blocks],
            **self._stop(),
            "usage": self._usage(),
        }

    def _content(self, block: Block) -> Json:
        if block.kind == "reasoning":
            return {"type": "thinking", "thinking": block.text, "signature": SIGNATURE}
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        call_id = f"toolu_{self.stable_id(block.index)}"
        return {"type": "tool_use", "id": call_id, "name": block.name, "input": _input(block.text)}

    def _stop(self) -> Json:
        if self.finish_reason == "stop" and isinstance(self.stop_reason, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": self.stop_reason}
        asked = self.completion_tokens == self.params.max_tokens
        length = "max_tokens" if asked else "model_context_window_exceeded"
        reasons = {None: None, "stop": "end_turn", "tool_calls": "tool_use", "length": length}
        return {"stop_reason": reasons[self.finish_reason], "stop_sequence": None}

    def _usage(self) -> Json:
        return {
            "input_tokens": self.prompt_tokens - self.cached_tokens,
            "cache_read_input_tokens": self.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": self.completion_tokens,
            "output_tokens_details": {"thinking_tokens": self.reasoning_tokens},
        }


def _delta(block: Block, delta: Json) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}


def _input(arguments: str) -> Json | msgspec.Raw:
    """The arguments as written. They must be an object here, even when broken or cut off."""
    try:
        msgspec.json.decode(arguments, type=dict)
    except (msgspec.DecodeError, RecursionError):
        return {"unparsed": arguments} if arguments else {}
    return msgspec.Raw(arguments)
