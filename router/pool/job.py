"""A request in flight. Its tokens so far are all that any actor needs to carry it on."""

import asyncio
from dataclasses import dataclass, field
from typing import Literal

from protocol.messages import Attempt, Delta, Prepared
from protocol.request import Params
from router.errors import ApiError
from router.metrics import EngineMetrics
from router.pool.member import Member, Role


class Run:
    """One request: a job for each prompt, and the deltas that its client has yet to be sent."""

    def __init__(self, params: Params, prepared: Prepared, started: float) -> None:
        self.params, self.prepared, self.started = params, prepared, started
        self.jobs = [
            Job(self, prompt, index * params.n, {choice: [] for choice in range(params.n)})
            for index, prompt in enumerate(prepared.prompts)
        ]
        self.unfinished = len(self.jobs) * params.n
        self.unread: list[tuple[int, Delta]] = []  # each with its choice's index in the answer
        self.error: ApiError | None = None
        self.fingerprint = ""
        self.resumed_at: list[int] = []  # the output position at each hand-over, for the log
        self._loop = asyncio.get_running_loop()
        self._news: asyncio.Future[None] | None = None  # an `Event` costs too much for each token

    def news(self) -> asyncio.Future[None]:
        """Done when there is something to read, or at the next `wake`."""
        self._news = news = self._loop.create_future()
        if self.unread or self.error:
            news.set_result(None)
        return news

    def wake(self) -> None:
        if self._news and not self._news.done():
            self._news.set_result(None)


@dataclass(eq=False, slots=True)
class Job:
    """One prompt's choices."""

    run: Run
    prompt: list[int]
    first_index: int
    choices: dict[int, list[int]]  # the unfinished ones, with their tokens so far
    stage: Literal["waiting", "opening", "prefill", "running", "parked", "done"] = "waiting"
    attempt: int = 0
    members: dict[Role, Member] = field(default_factory=dict)
    metrics: EngineMetrics = field(init=False)  # of this attempt's worker
    hashes: list[bytes] = field(default_factory=list)
    fingerprint: str | None = None  # of the worker that began the answer
    cached_tokens: int | None = None
    prefilled: bool = False  # a prefill worker has had its one try
    fruitful: bool = False  # this attempt has given a token
    strikes: int = 0  # deaths in a row under attempts that gave none
    suspected_by: Role | None = None
    waited_seconds: int = 0
    last_token_at: dict[int, float] = field(default_factory=dict)

    def as_attempt(self) -> Attempt:
        return Attempt(
            number=self.attempt,
            prompt=self.prompt,
            params=self.run.params,
            plan=self.run.prepared.plan,
            choices=self.choices,
        )
