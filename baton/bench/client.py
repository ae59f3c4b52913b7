"""Puts one workload on one OpenAI-compatible server, and times every streamed chunk."""

import asyncio
import random
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Any

import aiohttp
import msgspec

from baton.bench.results import BenchError, Reply
from baton.bench.workloads import Workload, words


class Client:
    def __init__(self, http: aiohttp.ClientSession, url: str, model: str | None) -> None:
        self.http, self.model = http, model
        self.url = url.rstrip("/").removesuffix("/v1")

    async def get(self, path: str) -> Any:
        async with self._request("GET", path) as response:
            return await response.json()

    async def warm_up(self) -> None:
        if not self.model:
            async with self._request("GET", "/v1/models") as response:
                self.model = (await response.json())["data"][0]["id"]
        await self.ask(Workload(about="warm-up", max_tokens=8), "one of the", Reply())

    async def run(
        self, work: Workload, seed: int, repeat: int, advance: Callable[[], None]
    ) -> list[Reply]:
        """Equal seeds give equal prompts and arrivals, so that every server gets the same."""
        replies: list[Reply] = []
        slots = asyncio.Semaphore(work.count if work.rate else work.clients)
        shared = " ".join(words(work.shared_words, f"{seed} {work.about}"))
        fresh = f"{seed} {work.about} {repeat}"

        async def converse(index: int, delay: float) -> None:
            await asyncio.sleep(delay)
            async with slots:
                text = shared
                for turn in range(work.turns):
                    new = words(work.prompt_words, f"{fresh} {index} {turn}")
                    text = " ".join([text, *new]).lstrip()
                    replies.append(reply := Reply())
                    text += await self.ask(work, text, reply)
                    advance()

        async def intrude() -> None:
            while sum(bool(reply.first) for reply in replies) < min(work.clients, work.count):
                await asyncio.sleep(0.05)
            prompt = " ".join(words(work.intruder_words, fresh))
            await self.ask(replace(work, max_tokens=1, chat=None), prompt, Reply())

        arrivals, delay = random.Random(fresh), 0.0
        jobs = [intrude()] if work.intruder_words else []
        for index in range(work.count):
            jobs.append(converse(index, delay))
            delay += arrivals.expovariate(work.rate) if work.rate else 0
        await asyncio.gather(*jobs)
        return replies

    async def ask(self, work: Workload, prompt: str, reply: Reply) -> str:
        """Fills in `reply` as the answer streams, and returns its text."""
        route, body = work.body(prompt)
        body |= {"model": self.model, "stream": True, "stream_options": {"include_usage": True}}
        pieces, usage = [], None
        async with self._request("POST", f"/v1/{route}", body) as response:
            async for line in response.content:
                data = line.removeprefix(b"data:").lstrip()
                if not data.startswith(b"{"):
                    continue
                now, event = time.perf_counter(), msgspec.json.decode(data)
                if "error" in event:
                    raise BenchError(f"{self.url} failed in a stream: {event['error']}")
                usage = event.get("usage") or usage
                for choice in event.get("choices") or ():
                    delta = choice.get("delta") or {}
                    text = choice.get("text") or delta.get("content") or delta.get("reasoning")
                    if text or "role" not in delta:
                        reply.first = reply.first or now
                    if text:
                        pieces.append(text)
                        reply.chunks.append(now)
            if not (usage and reply.first):
                raise BenchError(f"{self.url} ended a stream with no tokens or no usage.")
            reply.prompt_tokens, reply.tokens = usage["prompt_tokens"], usage["completion_tokens"]
        reply.end = time.perf_counter()
        return "".join(pieces)

    @asynccontextmanager
    async def _request(
        self, method: str, path: str, body: Any = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Any failure, also one to make sense of the answer, ends the benchmark with its cause."""
        url = self.url + path
        try:
            async with self.http.request(method, url, json=body) as response:
                if response.status != 200:
                    text = await response.text(errors="replace")
                    raise BenchError(f"{url} answered {response.status}: {text[:500]}")
                yield response
        except (aiohttp.ClientError, TimeoutError) as error:
            raise BenchError(f"{url} failed: {type(error).__name__}: {error}") from error
        except (LookupError, TypeError, ValueError) as error:
            raise BenchError(f"{url} does not answer as OpenAI's API does: {error!r}") from error
