"""One place in a pool, and what the router knows of the actor that fills it now."""

import asyncio
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from msgspec import Struct

from protocol.channel import Outbox
from protocol.messages import Heartbeat, Load, WorkerInfo

if TYPE_CHECKING:
    from router.pool.job import Job

Role = Literal["decode", "prefill", "postprocess"]


@dataclass(eq=False)
class Member:
    role: Role
    index: int
    state: Literal["starting", "ready", "draining", "down"] = "starting"
    restarts: int = 0
    actor: int = 0
    pid: int | None = None
    rank_pids: list[int] = field(default_factory=list)
    node: str | None = None
    address: str = ""
    worker: WorkerInfo | None = None
    outbox: Outbox | None = None
    loaded: float = 0.0  # of the weights, while starting
    lost: asyncio.Event = field(default_factory=asyncio.Event)  # its supervisor must replace it

    jobs: "dict[Job, int]" = field(default_factory=dict)  # each with its number of sequences
    sequences: int = 0
    trial: "Job | None" = None  # a suspect that has this actor to itself

    load: Load = field(default_factory=Load)
    blocks: set[bytes] = field(default_factory=set)
    heartbeat: Heartbeat | None = None
    progress: int | None = None  # at the last check
    silent_seconds: int = 0
    stuck_seconds: int = 0
    missing: dict[int, int] = field(default_factory=dict)  # attempt: checks it was not held at

    def __str__(self) -> str:
        return f"{self.role} worker {self.index}"

    def send(self, message: Struct) -> None:
        if self.outbox is not None:
            self.outbox.send(message)

    def take(self, job: "Job") -> None:
        self.jobs[job] = len(job.choices)
        self.sequences += len(job.choices)

    def release(self, job: "Job") -> None:
        self.sequences -= self.jobs.pop(job, 0)
        if self.trial is job:
            self.trial = None

    def hear(self, heartbeat: Heartbeat) -> None:
        self.heartbeat, self.silent_seconds = heartbeat, 0
        self.load = heartbeat.load or self.load
        for block, cached in heartbeat.blocks:
            (self.blocks.add if cached else self.blocks.discard)(block)

    def forget(self) -> None:
        """The actor is gone."""
        if self.outbox is not None:
            self.outbox.close()
        self.state, self.actor, self.pid, self.outbox = "down", 0, None, None
        self.load, self.blocks, self.heartbeat, self.progress = Load(), set(), None, None
        self.loaded, self.silent_seconds, self.stuck_seconds, self.missing = 0.0, 0, 0, {}

    def status(self) -> dict[str, Any]:
        status = {key: getattr(self, key) for key in ("index", "pid", "node", "state", "restarts")}
        if self.role == "postprocess":
            return status | {"running": self.sequences}
        return status | {
            "role": self.role,
            "rank_pids": self.rank_pids if self.pid else [],
            "backend": self.worker and self.worker.backend,
            "fingerprint": self.worker and self.worker.fingerprint,
            "running": self.load.running,
            "waiting": self.load.waiting,
            "used_blocks": self.load.used_blocks,
            "cached_blocks": len(self.blocks),
            "num_blocks": self.worker and self.worker.num_blocks,
            "computed_tokens": self.load.computed_tokens,
        }
