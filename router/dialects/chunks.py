"""What chat and completions share: an envelope of choices, the usage, and `[DONE]`."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from msgspec import structs
from msgspec.json import encode

from protocol.messages import Candidate, Delta, Head
from router.dialects.dialect import Dialect, event
from router.dialects.route import Json
from router.errors import ApiError

DONE = b"data: [DONE]\n\n"
MARK = "<text>"  # found from the right, since a model's name may be anything


class ChunkDialect(Dialect):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __post_init__(self) -> None:
        super().__post_init__()
        self._frames: dict[int, list[bytes]] = {}  # by choice: the bytes before and after its text

    @abstractmethod
    def content(self, index: int, deltas: Sequence[Delta]) -> Json:
        """The dialect's own keys of a choice: for one delta in a stream, for all in an answer."""

    def prompt_keys(self, head: Head) -> Json:
        """The envelope's keys that describe the prompt."""
        return {}

    def events(self, index: int, delta: Delta) -> bytes:
        """Most chunks of a choice differ only in their text, so the rest is encoded once."""
        if delta.head or delta.finish_reason or delta.logprob or delta.reasoning or delta.calls:
            return self._event(index, delta)
        if not (frame := self._frames.get(index)):
            if self.wants_ids or self.options.continuous_usage_stats:
                return self._event(index, delta)
            marked = self._event(index, structs.replace(delta, text=MARK))
            frame = self._frames[index] = marked.rsplit(encode(MARK), 1)
        return encode(delta.text).join(frame)

    def _event(self, index: int, delta: Delta) -> bytes:
        chunk = self.chunk([self._choice(index, (delta,))])
        return event(chunk | self.prompt_keys(delta.head) if delta.head and not index else chunk)

    def closing(self) -> bytes:
        if self.options.include_usage:
            return event(self.chunk([]) | {"usage": self._usage()}) + DONE
        return DONE

    def failure(self, error: ApiError) -> bytes:
        return event(error.body()) + DONE

    def whole(self, choices: list[list[Delta]]) -> Json:
        answer = self.chunk([self._choice(index, deltas) for index, deltas in enumerate(choices)])
        head = choices[0][0].head
        assert head
        return (
            answer | {"object": self.whole_object, "usage": self._usage()} | self.prompt_keys(head)
        )

    def chunk(self, choices: list[Json]) -> Json:
        chunk = {
            "id": self.id_prefix + self.request_id,
            "object": self.chunk_object,
            "created": self.created,
            "model": self.model,
            "system_fingerprint": self.run.fingerprint,
            "choices": choices,
        }
        if self.options.continuous_usage_stats:
            chunk["usage"] = self._usage()
        elif self.options.include_usage:
            chunk["usage"] = None
        return chunk

    def _choice(self, index: int, deltas: Sequence[Delta]) -> Json:
        choice = self.content(index, deltas)
        choice["finish_reason"] = deltas[-1].finish_reason
        if deltas[-1].finish_reason:
            choice["stop_reason"] = deltas[-1].stop_reason
        if self.wants_ids:
            choice["token_ids"] = [d.token_id for d in deltas if d.token_id is not None]
        return choice

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": self.prompt_tokens + self.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": self.reasoning_tokens},
        }

    @property
    def wants_ids(self) -> bool:
        return self.options.return_token_ids or self.pool.settings.skip_tokenizer_init

    def about_prompt(self, index: int, head: Head) -> Json:
        """vLLM's `prompt_token_ids` and `prompt_logprobs`, where they were asked for."""
        keys: Json = {}
        if self.wants_ids:
            keys["prompt_token_ids"] = self.run.jobs[index // self.params.n].prompt
        if (count := self.checked.values.get("prompt_logprobs")) is not None and head.logprobs:
            keys["prompt_logprobs"] = [None] + [
                {
                    c.token_id: {"logprob": c.logprob, "rank": rank, "decoded_token": self.spell(c)}
                    for rank, c in [(entry.rank, entry.token), *enumerate(entry.top[:count], 1)]
                }
                for entry in head.logprobs[1:]
            ]
        return keys

    def spell(self, token: Candidate) -> str:
        """A token as text. Part of a character is written as OpenAI does, so none collide."""
        if token.data is None or self.options.return_tokens_as_token_ids:
            return f"token_id:{token.token_id}"
        try:
            return token.data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token.data)
