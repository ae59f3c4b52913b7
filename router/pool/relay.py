"""The baton: starts attempts, takes their tokens, and hands a job on when an attempt ends early."""

import itertools
from collections.abc import Callable

from protocol.messages import Abort, Delta, Open, Prefill, Prefilled, Submit
from router.errors import ApiError
from router.metrics import ModelMetrics
from router.pool.job import Job, Run
from router.pool.member import Member, Role
from router.pool.placement import choose_worker, uncached_tokens

LONG_PROMPT = 256  # uncached tokens from which a prefill worker is worth the transfer
MAX_UNREAD = 4096  # deltas for a client that has stopped reading; then its request is parked
STRIKES = 2  # one death is usually someone else's fault


class Relay:
    def __init__(self, ready: Callable[[Role], list[Member]], metrics: ModelMetrics) -> None:
        self._ready, self._metrics = ready, metrics
        self._numbers = itertools.count(1)
        self.attempts: dict[int, Job] = {}
        self.waiting: dict[Job, None] = {}  # in order of arrival

    def submit(self, jobs: list[Job]) -> None:
        for job in jobs:
            job.stage, self.waiting[job] = "waiting", None
        self.dispatch()

    def end(self, run: Run, error: ApiError | None = None) -> None:
        """Abort what is left of a request, everywhere."""
        run.error = run.error or error
        for job in run.jobs:
            self._retract(job)
            job.stage = "done"
        run.wake()

    def read(self, run: Run) -> list[tuple[int, Delta]]:
        """The deltas since the last read, then any error. Jobs parked for a slow client go on."""
        if run.error and not run.unread:
            raise run.error
        unread, run.unread = run.unread, []
        if len(unread) > MAX_UNREAD:
            self.submit([job for job in run.jobs if job.stage == "parked"])
        return unread

    def dispatch(self) -> None:
        """Start what can start. A suspect goes first, to an actor that has nothing else."""
        for job in sorted(self.waiting, key=lambda job: job.suspected_by is None):
            free = {
                role: [
                    member
                    for member in self._ready(role)
                    if not member.trial and not (role == job.suspected_by and member.jobs)
                ]
                for role in ("decode", "postprocess")
            }
            if all(free.values()):
                postprocess = min(free["postprocess"], key=lambda member: member.sequences)
                self._start(job, choose_worker(job, free["decode"]), postprocess)

    def _start(self, job: Job, worker: Member, postprocess: Member) -> None:
        del self.waiting[job]
        job.attempt, job.stage = next(self._numbers), "opening"
        job.fruitful, job.waited_seconds = False, 0
        job.members = {"decode": worker, "postprocess": postprocess}
        job.metrics = self._metrics.of(worker)
        self.attempts[job.attempt] = job
        worker.take(job)
        postprocess.take(job)
        if job.suspected_by:
            job.members[job.suspected_by].trial = job
        assert worker.worker
        job.fingerprint = job.fingerprint or worker.worker.fingerprint
        job.run.fingerprint = job.run.fingerprint or job.fingerprint
        postprocess.send(Open(job.as_attempt()))

    def on_opened(self, attempt: int) -> None:
        if not (job := self.attempts.get(attempt)):
            return
        worker = job.members["decode"]
        if helpers := self._prefill_workers(job, worker):
            job.stage, job.prefilled = "prefill", True
            job.members["prefill"] = helper = choose_worker(job, helpers)
            helper.take(job)
            helper.send(Prefill(job.as_attempt(), worker.actor))
        else:
            self._run(job)

    def _prefill_workers(self, job: Job, worker: Member) -> list[Member]:
        if job.prefilled or job.suspected_by or job.run.params.prompt_logprobs is not None:
            return []
        like = [
            member
            for member in self._ready("prefill")
            if member.worker and worker.worker
            if member.worker.fingerprint == worker.worker.fingerprint
        ]
        return like if like and uncached_tokens(job, worker) >= LONG_PROMPT else []

    def on_prefilled(self, done: Prefilled) -> None:
        if job := self.attempts.get(done.attempt):
            job.members.pop("prefill").release(job)
            if job.cached_tokens is None:  # blocks that were only just computed are no cache hit
                job.cached_tokens = done.cached_tokens
            self._run(job)

    def _run(self, job: Job) -> None:
        job.stage = "running"
        job.members["decode"].send(Submit(job.as_attempt(), job.members["postprocess"].address))

    def on_delta(self, delta: Delta, now: float) -> None:
        job = self.attempts.get(delta.attempt)
        if job is None:
            return
        run = job.run
        if delta.error:
            return self.end(run, ApiError(400, delta.error))
        tokens = job.choices.get(delta.choice)
        if tokens is None or delta.position < len(tokens):
            return
        if delta.position > len(tokens):
            return self.hand_over(job, "gap")
        if delta.head and job.cached_tokens is None:
            job.cached_tokens = delta.head.cached_tokens
        job.metrics.count(job, delta, now)
        job.fruitful = True
        if delta.token_id is not None:
            tokens.append(delta.token_id)
        run.unread.append((job.first_index + delta.choice, delta))
        run.wake()
        if delta.finish_reason:
            self._finish(job, delta.choice)
        if job.strikes:
            self._acquit(job)
        if len(run.unread) > MAX_UNREAD + 4 * run.unfinished and job.attempt:
            self.hand_over(job, "slow_client", park=True)

    def _finish(self, job: Job, choice: int) -> None:
        del job.choices[choice]
        job.run.unfinished -= 1
        if job.choices:  # after a stop string the worker runs on until it is told
            job.members["decode"].send(Abort(job.attempt, choice))
        else:
            self._retract(job)
            job.stage = "done"

    def _acquit(self, job: Job) -> None:
        role, job.suspected_by, job.strikes = job.suspected_by, None, 0
        if role and job.attempt:
            job.members[role].trial = None
            if any(other.suspected_by == role for other in self.waiting):
                self.hand_over(job, "isolation")  # the next suspect needs the actor empty

    def on_death(self, member: Member) -> None:
        for job in list(member.jobs):
            reached = member.role == "postprocess" or job.stage == "running"
            if member.trial is job and reached:
                message = f"This request ended a {member.role} worker that was running it alone."
                self.end(job.run, ApiError(500, message))
            elif job.attempt:  # none when a sibling has just failed the request
                if reached and not job.fruitful:
                    job.strikes += 1
                    job.suspected_by = member.role if job.strikes >= STRIKES else None
                self.hand_over(job, f"{member.role}_lost")

    def hand_over(self, job: Job, cause: str, park: bool = False) -> None:
        """End the job's attempt. `dispatch` starts the next, unless it is parked."""
        position = max(map(len, job.choices.values()))
        if (plugin := job.run.prepared.stateful) and position:
            message = f"The request cannot be handed over ({cause}): {plugin} is stateful."
            return self.end(job.run, ApiError(503, message))
        self._metrics.count_hand_over(cause, mid_stream=position > 0)
        job.run.resumed_at.append(position)
        self._retract(job)
        job.stage = "parked" if park else "waiting"
        if not park:
            self.waiting[job] = None

    def _retract(self, job: Job) -> None:
        self.waiting.pop(job, None)
        self.attempts.pop(job.attempt, None)
        for member in job.members.values():
            member.send(Abort(job.attempt))
            member.release(job)
        job.attempt, job.members = 0, {}
