"""What every generating route shares. A dialect only says how deltas are written."""

import asyncio
import hashlib
import time
from abc import abstractmethod
from collections.abc import AsyncIterator, Iterable
from typing import Any

import msgspec

from protocol.messages import Delta
from router.errors import ApiError, internal_error
from router.exchange import Route
from router.pool.job import Run

KEEP_ALIVE_SECONDS = 15


def event(content: Any, name: str | None = None) -> bytes:
    """One server-sent event."""
    data = b"data: " + msgspec.json.encode(content) + b"\n\n"
    return b"event: " + name.encode() + b"\n" + data if name else data


class Dialect(Route):
    run: Run
    completion_tokens = reasoning_tokens = 0  # so far, over all choices

    def opening(self) -> Iterable[bytes]:
        return ()

    @abstractmethod
    def events(self, index: int, delta: Delta) -> Iterable[bytes]:
        """What the stream says for one delta of choice `index`."""

    @abstractmethod
    def closing(self) -> Iterable[bytes]: ...

    @abstractmethod
    def failure(self, error: ApiError) -> Iterable[bytes]:
        """The end of a stream that fails after its headers."""

    @abstractmethod
    def whole(self, choices: list[list[Delta]]) -> dict[str, Any]:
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
        self.request_id, self.created = exchange.state["request_id"], int(time.time())
        self.model, self.params, self.options = exchange.model, request.params, self.checked.options
        with self.pool.admitting(self.params.n * max(1, len(request.prompts))):
            prepared = await self.prepare()
            await self.pool.wait_for("decode")
        exchange.extra_headers["x-baton-seed"] = str(self.params.seed)
        with self.pool.run(self.params, prepared, exchange.started) as self.run:
            try:
                await (self._stream() if self.options.stream else self._collect())
            finally:
                exchange.logged["prompt_tokens"] = self.prompt_tokens
                exchange.logged["completion_tokens"] = self.completion_tokens
                if positions := self.run.resumed_at[:8]:
                    exchange.logged["resumed_at"] = ",".join(map(str, positions))

    async def _batches(self) -> AsyncIterator[list[tuple[int, Delta]]]:
        while True:
            await self.run.news.wait()
            yield self.pool.read(self.run)
            if not self.run.unread:
                if not self.run.unfinished:
                    return
                if self.run.error:
                    raise self.run.error

    def _count(self, delta: Delta) -> None:
        self.completion_tokens += delta.token_id is not None
        self.reasoning_tokens += delta.is_reasoning

    async def _collect(self) -> None:
        choices: list[list[Delta]] = [[] for _ in range(len(self.run.jobs) * self.params.n)]
        async for batch in self._batches():
            for index, delta in batch:
                self._count(delta)
                choices[index].append(delta)
        if self.params.logprobs is None and self.params.prompt_logprobs is None:
            await self.exchange.send_json(self.whole(choices))
        else:  # there may be millions of them
            await self.exchange.send_json(await asyncio.to_thread(self.whole, choices))

    async def _stream(self) -> None:
        send, sent_at = self.exchange.send_bytes, time.monotonic()
        await self.exchange.send_headers("text/event-stream; charset=utf-8")
        if opening := b"".join(self.opening()):
            await send(opening)
        try:
            async for batch in self._batches():  # an empty one comes every second of silence
                parts: list[bytes] = []
                for index, delta in batch:
                    self._count(delta)
                    parts += self.events(index, delta)
                now = time.monotonic()
                if parts or now - sent_at >= KEEP_ALIVE_SECONDS:
                    await send(b"".join(parts) or b": keep-alive\n\n")
                    sent_at = now
            last = self.closing()
        except Exception as cause:
            error = cause if isinstance(cause, ApiError) else internal_error(self.request_id)
            self.exchange.state["failure"] = error.status
            last = self.failure(error)
        await send(b"".join(last), more=False)
