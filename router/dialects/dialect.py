"""What every generating route shares. A dialect only says how deltas are written."""

import asyncio
import hashlib
import time
from abc import abstractmethod
from typing import Any

import msgspec

from protocol.messages import Delta
from router.dialects.route import Json, Route
from router.errors import ApiError, as_api_error
from router.pool.job import Run

KEEP_ALIVE_SECONDS = 15


def event(content: Any, name: str | None = None) -> bytes:
    """One server-sent event."""
    data = b"data: " + msgspec.json.encode(content) + b"\n\n"
    return b"event: " + name.encode() + b"\n" + data if name else data


class Dialect(Route):
    run: Run

    def __post_init__(self) -> None:
        super().__post_init__()
        self.request_id, self.created = self.exchange.request_id, int(time.time())
        self.completion_tokens = self.reasoning_tokens = 0  # so far, over all choices

    def opening(self) -> bytes:
        return b""

    @abstractmethod
    def events(self, index: int, delta: Delta) -> bytes:
        """What the stream says for one delta of choice `index`."""

    @abstractmethod
    def closing(self) -> bytes: ...

    @abstractmethod
    def failure(self, error: ApiError) -> bytes:
        """The end of a stream that fails after its headers."""

    @abstractmethod
    def whole(self, choices: list[list[Delta]]) -> Json:
        """The unstreamed answer: the fold of the same deltas."""

    @property
    def prompt_tokens(self) -> int:
        return sum(len(job.prompt) for job in self.run.jobs)

    @property
    def cached_tokens(self) -> int:
        return sum(job.cached_tokens or 0 for job in self.run.jobs)

    def stable_id(self, *place: int) -> str:
        """An id for a part of the answer, such as a call, that no hand-over can change."""
        return hashlib.sha256(repr((self.request_id, place)).encode()).hexdigest()[:24]

    async def respond(self) -> None:
        exchange, request = self.exchange, self.checked.request
        with self.pool.admitting(self.params.n * max(1, len(request.prompts))):
            prepared = await self.prepare()
            await self.pool.wait_for("decode")
        exchange.answer_headers["x-baton-seed"] = str(self.params.seed)
        with self.pool.run(self.params, prepared, exchange.started) as self.run:
            try:
                await (self._stream() if self.options.stream else self._collect())
            finally:
                exchange.logged["prompt_tokens"] = self.prompt_tokens
                exchange.logged["completion_tokens"] = self.completion_tokens
                if positions := self.run.resumed_at[:8]:
                    exchange.logged["resumed_at"] = ",".join(map(str, positions))

    def _count(self, delta: Delta) -> None:
        self.completion_tokens += delta.token_id is not None
        self.reasoning_tokens += delta.is_reasoning

    async def _collect(self) -> None:
        run, read = self.run, self.pool.relay.read
        choices: list[list[Delta]] = [[] for _ in range(len(run.jobs) * self.params.n)]
        while run.unfinished or run.unread:
            await run.news()
            for index, delta in read(run):
                self._count(delta)
                choices[index].append(delta)
        if self.params.logprobs is None and self.params.prompt_logprobs is None:
            await self.exchange.send_json(self.whole(choices))
        else:  # there may be millions of them
            await self.exchange.send_json(await asyncio.to_thread(self.whole, choices))

    async def _stream(self) -> None:
        run, read, send = self.run, self.pool.relay.read, self.exchange.send_part
        await self.exchange.open_stream()
        await send(self.opening())
        sent_at = time.monotonic()
        try:
            while run.unfinished or run.unread:
                await run.news()  # also once a second, with none
                parts = []
                for index, delta in read(run):
                    self._count(delta)
                    parts.append(self.events(index, delta))
                data, now = b"".join(parts), time.monotonic()
                if data or now - sent_at >= KEEP_ALIVE_SECONDS:
                    await send(data or b": keep-alive\n\n")
                    sent_at = now
            last = self.closing()
        except Exception as cause:
            error = as_api_error(cause, self.request_id)
            self.exchange.status = error.status
            last = self.failure(error)
        await self.exchange.send_last(last)
