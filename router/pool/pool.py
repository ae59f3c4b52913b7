"""One served model: its members, its inbox, and the admission of requests."""

import asyncio
import contextlib
import itertools
import logging
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from protocol import messages
from protocol.channel import Inbox, Outbox
from protocol.messages import Network, Prepared, TextInfo, WorkerInfo
from protocol.request import Params
from protocol.settings import ModelSettings, ServerSettings
from router.contract.field import Served, Values
from router.errors import ApiError
from router.metrics import Metrics
from router.pool.job import Run
from router.pool.member import Member, Role
from router.pool.relay import Relay
from router.pool.watchdog import find_hang, reconcile

log = logging.getLogger("baton")
CALL_SECONDS, CALL_TRIES = 60, 3
METADATA_SECONDS = 2


class Pool:
    """A supervisor fills `members`, and reports each one `up` and `down`."""

    def __init__(
        self,
        settings: ModelSettings,
        server: ServerSettings,
        network: Network,
        metrics: Metrics,
        defaults: Values,
    ) -> None:
        self.settings, self.server, self.network = settings, server, network
        self.name = settings.names[0]
        self.members: list[Member] = []
        self.metrics = metrics.for_pool(self)
        self.relay = Relay(self.ready, self.metrics)
        self.runs: set[Run] = set()
        self.preparing = 0  # sequences that are admitted and not yet in a run
        self.closed: str | None = "The model is loading."  # why no request is admitted
        self.defaults = defaults  # the model's own, for sampling
        self.ask_vocab_size: Callable[[], Awaitable[int | None]] | None = None
        self.vocab_size: int | None = None
        self.max_model_len = self.logits_width = 0  # the least that any worker has reported
        self._has_plugins = self.has_template = False
        self._calls: dict[int, tuple[Member, asyncio.Future[Any]]] = {}
        self._call_numbers = itertools.count()
        self._changed = asyncio.Event()
        self.inbox: Inbox[messages.ToRouter] = Inbox(network, messages.ToRouter)
        asyncio.get_running_loop().add_reader(self.inbox.socket.fileno(), self._receive)
        self._watching = asyncio.create_task(self._watch())

    def ready(self, role: Role) -> list[Member]:
        return [m for m in self.members if m.role == role and m.state == "ready"]

    def trouble(self) -> str | None:
        """Why a request could not be served right now."""
        needed: dict[Role, str] = {"postprocess": "postprocess actor", "decode": "worker"}
        absent = " and no ".join(noun for role, noun in needed.items() if not self.ready(role))
        return self.closed or (f"No {absent} is up." if absent else None)

    def up(self, member: Member, info: WorkerInfo | TextInfo) -> None:
        member.state, member.address = "ready", info.address
        member.outbox = Outbox(self.network, info.address)
        if isinstance(info, TextInfo):
            self._has_plugins, self.has_template = info.has_plugins, info.has_template
        else:
            member.worker, self.logits_width = info, info.logits_width
            self.max_model_len = min(info.max_model_len, self.max_model_len or info.max_model_len)
        self.relay.dispatch()
        self._changed.set()

    def down(self, member: Member) -> None:
        member.forget()
        self.relay.on_death(member)
        self.relay.dispatch()
        for callee, reply in self._calls.values():
            if callee is member and not reply.done():
                reply.set_result(None)

    def drain(self, member: Member) -> None:
        """Move a leaving member's jobs on. Those with a stateful plug-in must finish there."""
        member.state = "draining"
        for job in [job for job in member.jobs if not job.run.prepared.stateful]:
            self.relay.hand_over(job, "resize")
        self.relay.dispatch()

    async def served(self) -> Served:
        if self.closed:
            raise ApiError(503, self.closed)
        if self.settings.skip_tokenizer_init:
            self.vocab_size = self.logits_width
        elif self.vocab_size is None and self.ask_vocab_size:
            try:
                size = await asyncio.wait_for(self.ask_vocab_size(), METADATA_SECONDS)
                self.vocab_size = size and min(size, self.logits_width)
            except Exception as error:  # it stays unknown, and the next request asks again
                log.warning("The vocabulary size is not known yet: %r", error)
        return Served(self.vocab_size, self.settings.max_logprobs, self._has_plugins, self.defaults)

    async def wait_for(self, role: Role) -> None:
        """Wait out a restart, up to the deadline."""
        deadline = time.monotonic() + self.server.failover_timeout
        while self.closed or not self.ready(role):
            if self.closed or time.monotonic() > deadline:
                raise ApiError(503, self.trouble() or "")
            self._changed.clear()
            await self._changed.wait()

    async def call(self, message: Callable[[int], messages.ToPostprocess]) -> Any:
        """A postprocess actor's reply to `message(call)`. If that actor dies, another's."""
        for _ in range(CALL_TRIES):
            await self.wait_for("postprocess")
            busy = [callee for callee, _ in self._calls.values()]
            member = min(self.ready("postprocess"), key=lambda m: (busy.count(m), m.sequences))
            number, future = next(self._call_numbers), asyncio.get_running_loop().create_future()
            self._calls[number] = member, future
            try:
                member.send(message(number))
                if reply := await asyncio.wait_for(future, CALL_SECONDS):
                    return reply
            except TimeoutError:
                raise ApiError(503, f"Postprocess gave no answer in {CALL_SECONDS} s.") from None
            finally:
                del self._calls[number]
        raise ApiError(500, f"{CALL_TRIES} postprocess actors died while preparing this request.")

    @contextlib.contextmanager
    def admitting(self, sequences: int) -> Iterator[None]:
        """Hold a place in the queue while a request is prepared, until `run` takes it over."""
        limit = self.server.max_num_queued_reqs
        if sequences > limit:
            raise ApiError(400, f"The request has {sequences} sequences; the queue holds {limit}.")
        if self.preparing + sum(run.unfinished for run in self.runs) + sequences > limit:
            raise ApiError(429, f"The queue is full: it holds {limit} sequences.")
        self.preparing += sequences
        try:
            yield
        finally:
            self.preparing -= sequences

    @contextlib.contextmanager
    def run(self, params: Params, prepared: Prepared, started: float) -> Iterator[Run]:
        """Leaving the scope aborts the request everywhere."""
        run = Run(params, prepared, started)
        self.runs.add(run)
        try:
            self.relay.submit(run.jobs)
            yield run
        finally:
            self.runs.remove(run)
            self.relay.end(run)
            self.relay.dispatch()
            run.jobs.clear()  # no cycle is left for the collector

    def shut(self, reason: str) -> None:
        self.closed = reason
        self._changed.set()
        for run in self.runs:
            self.relay.end(run, ApiError(503, reason))

    def close(self) -> None:
        self._watching.cancel()
        asyncio.get_running_loop().remove_reader(self.inbox.socket.fileno())
        self.inbox.close()

    def _receive(self) -> None:
        for message in self.inbox.drain():
            match message:
                case messages.Deltas():
                    now = time.monotonic()
                    for delta in message.deltas:
                        self.relay.on_delta(delta, now)
                    for attempt in message.gaps:
                        if job := self.relay.attempts.get(attempt):
                            self.relay.hand_over(job, "gap")
                case messages.Opened():
                    self.relay.on_opened(message.attempt)
                case messages.Prefilled():
                    self.relay.on_prefilled(message)
                case messages.Heartbeat() | messages.Loading():
                    self._hear(message)
                case _:
                    if (call := self._calls.get(message.call)) and not call[1].done():
                        call[1].set_result(message)
        if self.relay.waiting:
            self.relay.dispatch()

    def _hear(self, message: messages.Heartbeat | messages.Loading) -> None:
        for member in [member for member in self.members if member.actor == message.actor]:
            if isinstance(message, messages.Loading):
                member.loaded = message.fraction
            else:
                if message.load:
                    self.metrics.of(member).count_load(member.load, message.load)
                member.hear(message)

    async def _watch(self) -> None:
        while True:
            self._receive()  # the socket signals edges only, and none before its first read
            for member in [m for m in self.members if m.state in ("ready", "draining")]:
                if reason := find_hang(member, self.server.hang_timeout):
                    log.error("Replacing %s of %s: %s.", member, self.name, reason)
                    self.down(member)
                    member.lost.set()
                else:
                    reconcile(member, self.relay)
            self.relay.dispatch()
            if not any(member.trial for member in self.members):  # else the queue is moving
                self._expire_waiting()
            self._changed.set()
            for run in self.runs:  # so that a silent stream can say that it is alive
                run.wake()
            await asyncio.sleep(1)

    def _expire_waiting(self) -> None:
        for job in list(self.relay.waiting):
            job.waited_seconds += 1
            if job.waited_seconds > self.server.failover_timeout:
                waited = f"The request waited {self.server.failover_timeout:g} s for a restart."
                self.relay.end(job.run, ApiError(503, f"{self.trouble() or ''} {waited}".strip()))
