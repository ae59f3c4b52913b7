"""A worker's loop around its engine: messages in, tokens and heartbeats out. No Ray here."""

import logging
import queue
import time
from collections import defaultdict, deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from protocol.channel import Inbox, Outbox, Pulse
from protocol.checkpoint import locate
from protocol.messages import (
    Abort,
    Heartbeat,
    Launch,
    Loading,
    Prefill,
    Prefilled,
    Rank,
    Sampled,
    Step,
    Submit,
    ToWorker,
    Vocabulary,
    WorkerInfo,
)
from workers.engine.engine import Engine
from workers.engine.handoff import PromptBlocks
from workers.runner import Runner

logger = logging.getLogger(__name__)
IDLE_WAIT_SECONDS = 0.02  # a message ends the wait at once; blocks from another worker do not
OUTBOX_SECONDS = 60.0  # an unused outbox may lead to an actor that is gone

Ship = Callable[[int, list[bytes], np.ndarray], None]


class WorkerService:
    """Only the thread in `run` changes the engine."""

    def __init__(self, launch: Launch, rank: Rank, ship: Ship) -> None:
        self._launch = launch
        self._rank = rank
        self._ship = ship
        self._router = Outbox(launch.network, launch.router_address)
        settings = launch.settings
        folder = locate(settings.model, settings.revision, weights=True)
        self._runner = Runner(settings, folder, rank, self._report_loading)
        self._progress = 0
        self._closed = False
        self._block_events: deque[tuple[bytes, bool]] = deque()
        self._addresses: dict[int, str] = {}  # by attempt: where its tokens go
        self._outboxes: dict[str, Outbox] = {}
        self._next_sweep = 0.0
        self._recent_addresses: set[str] = set()
        self._targets: dict[int, int] = {}  # by attempt: the worker that its blocks are for
        self._shipping: set[int] = set()
        self._shippers = ThreadPoolExecutor(4, "ship")
        self._arrivals: queue.SimpleQueue[tuple[list[bytes], np.ndarray, Future[None]]]
        self._arrivals = queue.SimpleQueue()

    def start(self, vocabulary: Vocabulary | None) -> WorkerInfo:
        runner, launch = self._runner, self._launch
        self._engine = Engine(
            runner, launch.settings, vocabulary, listener=self._block_events.append
        )
        self._inbox: Inbox[ToWorker] = Inbox(launch.network, ToWorker)
        self._pulse = Pulse(self._router, self._heartbeat)
        return WorkerInfo(
            address=self._inbox.address,
            backend=runner.backend.name,
            fingerprint=runner.fingerprint,
            logits_width=runner.logits_width,
            max_model_len=runner.max_model_len,
            end_token_ids=runner.end_token_ids,
            block_size=runner.backend.block_size,
            num_blocks=runner.num_blocks,
            warnings=runner.warnings,
        )

    def run(self) -> None:
        if self._rank.index:
            return self._runner.follow()
        try:
            while not self._closed:
                self._turn()
                self._progress += 1
        finally:
            self._pulse.close()
            self._inbox.close()
            for outbox in (self._router, *self._outboxes.values()):
                outbox.close()

    def close(self) -> None:
        """Make `run` return after this step."""
        self._closed = True

    def receive_blocks(self, hashes: list[bytes], data: np.ndarray) -> None:
        """From another thread. Returns once they are in the prefix cache."""
        stored: Future[None] = Future()
        self._arrivals.put((hashes, data, stored))
        stored.result()

    def _turn(self) -> None:
        engine = self._engine
        for message in self._inbox.drain(IDLE_WAIT_SECONDS if engine.idle else 0):
            self._handle(message)
        while not self._arrivals.empty():
            hashes, data, stored = self._arrivals.get()
            engine.receive_blocks(hashes, data)
            stored.set_result(None)
        if not engine.idle:
            self._send(engine.step())
        self._hand_over()
        if time.monotonic() > self._next_sweep:
            self._sweep_outboxes()

    def _handle(self, message: ToWorker) -> None:
        match message:
            case Submit(attempt, address):
                self._addresses[attempt.number] = address
                self._engine.add(attempt)
            case Prefill(attempt, target):
                self._targets[attempt.number] = target
                self._engine.prefill(attempt)
            case Abort(number, choice):
                self._engine.abort(number, choice)
                if number not in self._engine.groups:
                    self._addresses.pop(number, None)
                self._pulse.now()

    def _send(self, tokens: list[Sampled]) -> None:
        steps = defaultdict(list)
        for sampled in tokens:
            if address := self._addresses.get(sampled.attempt):
                steps[address].append(sampled)
        for address, step in steps.items():
            if address not in self._outboxes:
                self._outboxes[address] = Outbox(self._launch.network, address)
            self._outboxes[address].send(Step(step))
            self._recent_addresses.add(address)
        if ended := {each.attempt for each in tokens if each.finish_reason or each.error}:
            for number in ended - self._engine.groups.keys():
                self._addresses.pop(number, None)
            self._pulse.now()  # so that the router knows these blocks by the client's next turn

    def _hand_over(self) -> None:
        while self._engine.prefilled:
            blocks = self._engine.prefilled.pop(0)
            self._shipping.add(blocks.attempt)
            self._shippers.submit(self._ship_blocks, self._targets.pop(blocks.attempt), blocks)
        for number in [number for number in self._targets if number not in self._engine.groups]:
            self._router.send(Prefilled(number, 0))  # it was aborted, or has failed
            del self._targets[number]

    def _ship_blocks(self, target: int, blocks: PromptBlocks) -> None:
        try:
            if blocks.hashes:
                self._ship(target, blocks.hashes, blocks.data)
        except Exception as error:
            logger.warning("Worker %d must compute a prompt itself: %r", target, error)
        self._router.send(Prefilled(blocks.attempt, blocks.cached_tokens))
        self._shipping.discard(blocks.attempt)
        self._pulse.now()

    def _sweep_outboxes(self) -> None:
        for address in self._outboxes.keys() - self._recent_addresses:
            self._outboxes.pop(address).close()
        self._recent_addresses = set()
        self._next_sweep = time.monotonic() + OUTBOX_SECONDS

    def _heartbeat(self) -> Heartbeat:
        """On the pulse's thread. `_targets` is read before `_shipping`, where its attempts go."""
        events = self._block_events
        return Heartbeat(
            actor=self._launch.actor,
            progress=self._progress,
            attempts=list({*self._addresses, *self._targets, *self._shipping}),
            load=self._engine.load(),
            blocks=[events.popleft() for _ in range(len(events))],
        )

    def _report_loading(self, fraction: float) -> None:
        if self._rank.index == 0:
            self._router.send(Loading(self._launch.actor, fraction))
