"""The engine: schedule, run, update. It needs no Ray, no socket and no tokenizer.

With `overlap`, a step's tokens are read only once the next forward pass has been launched, which
takes them straight from the device. So the host's work hides behind the GPU's:

    host     schedule 2, launch forward 2 │ read 1, update, queue draws 2 │ schedule 3, launch ...
    device   forward 1, draws 1           │ forward 2 ...                 │ ... forward 2, draws 2

The draws of a step are queued after the update, so grammars, penalties and plug-ins see every
token. A step with drafts is read at once, since its outcome decides what the next one holds.
"""

import math
import time
from concurrent import futures
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from protocol.messages import Attempt, Load, Sampled, Scores, Vocabulary
from protocol.settings import ModelSettings
from workers.engine.batch import build_batch
from workers.engine.block_pool import BlockListener, BlockPool
from workers.engine.drafts import Drafter
from workers.engine.handoff import PromptBlocks, export_blocks, import_blocks
from workers.engine.pace import Pace, token_work
from workers.engine.scheduler import Chunk, Scheduler
from workers.engine.sequence import Group, Sequence
from workers.runner import Runner
from workers.sampling.grammar import Grammar
from workers.sampling.sampler import NOT_FINITE, Draws, Sampler
from workers.sampling.transfer import upload

SCORED_LOGITS = 2**23  # the most that are held at once to score a prompt
Reason = Literal["stop", "length"] | None


class Row(NamedTuple):
    """A token to draw. It counts only if the sequence's drafts before it were all right."""

    sequence: Sequence
    position: int  # in the output
    place: int  # among the step's tokens
    guess: int | None  # the draft token that the next row was computed from


@dataclass
class Flight:
    """A step whose draws have not been read."""

    rows: list[Row]
    draws: Draws
    work: float  # of a step with prompt tokens in it; else 0


class Engine:
    def __init__(
        self,
        runner: Runner,
        settings: ModelSettings,
        vocabulary: Vocabulary | None = None,
        *,
        listener: BlockListener | None = None,
        overlap: bool | None = None,
    ) -> None:
        backend, caching = runner.backend, settings.enable_prefix_caching
        self.runner = runner
        self.settings = settings
        self.pool = BlockPool(runner.num_blocks, listener if caching else None)
        self.scheduler = Scheduler(self.pool, backend.block_size, settings.max_num_seqs, caching)
        self.sampler = Sampler(
            backend, settings, runner.logits_width, runner.end_token_ids, vocabulary
        )
        self.groups: dict[int, Group] = {}
        self.prefilled: list[PromptBlocks] = []  # for the caller to take away
        self._overlap = backend.device.type == "cuda" if overlap is None else overlap
        self._max_tokens = min(
            settings.max_num_batched_tokens or runner.max_batched_tokens, runner.max_batched_tokens
        )
        self._drafter = Drafter(self.scheduler, settings.spec_tokens, backend.device.type)
        self._pace = Pace(runner.num_parameters)
        self._compiling: dict[Group, futures.Future[dict[int, Grammar]]] = {}
        self._flight: Flight | None = None
        self._busy_since = 0.0
        self._out: list[Sampled] = []

    @property
    def idle(self) -> bool:
        return not (self.groups or self._flight or self._out)

    def load(self) -> Load:
        """Safe to call from another thread."""
        groups = list(self.groups.values())
        sequences = [sequence for group in groups for sequence in list(group.sequences.values())]
        running = sum(bool(sequence.blocks) for sequence in sequences)
        return replace(
            self.scheduler.totals,
            running=running,
            waiting=len(sequences) - running,
            used_blocks=self.pool.num_blocks - self.pool.num_free,
            pending_tokens=sum(sequence.num_pending for sequence in sequences),
        )

    def add(self, attempt: Attempt) -> None:
        self._add(Group(attempt, self.runner.max_model_len))

    def prefill(self, attempt: Attempt) -> None:
        """Compute the blocks that another engine could reuse, and put them into `prefilled`."""
        self._add(Group(attempt, self.runner.max_model_len, prefill_only=True))

    def abort(self, attempt: int, choice: int | None = None) -> None:
        if group := self.groups.get(attempt):
            for sequence in list(group.sequences.values()):
                if choice in (None, sequence.index):
                    self._finish(sequence)

    @torch.inference_mode()
    def receive_blocks(self, hashes: list[bytes], data: np.ndarray) -> None:
        import_blocks(self.runner, self.pool, hashes, data)

    @torch.inference_mode()
    def step(self) -> list[Sampled]:
        self._collect_grammars()
        if self._flight and self._drafter.has_guess():
            self._land()
        if not self._flight:
            self._busy_since = time.perf_counter()
        if chunks := self._schedule():
            self._run(chunks)
        else:
            self._land()
        out, self._out = self._out, []
        return out

    def _add(self, group: Group) -> None:
        attempt, runner = group.attempt, self.runner
        if attempt.number in self.groups or not group.sequences:
            return
        self.groups[attempt.number] = group
        # The router checks these too. Here they would end the worker, and everyone's requests.
        first, ids = next(iter(group.sequences.values())), attempt.prompt
        if not ids or any(s.num_known > runner.max_model_len for s in group.sequences.values()):
            return self._fail(first, f"A prompt takes 1 to {runner.max_model_len} tokens.")
        if min(ids) < 0 or max(ids) >= runner.logits_width:
            return self._fail(first, f"The model's token ids end at {runner.logits_width - 1}.")
        if attempt.plan.grammar is None or group.prefill_only:
            self._enqueue(group, {})
        else:
            self._compiling[group] = self.sampler.compiler.submit(attempt)

    def _collect_grammars(self) -> None:
        if self._compiling and not (self.scheduler.running or self.scheduler.waiting):
            futures.wait(self._compiling.values(), 0.01, futures.FIRST_COMPLETED)
        for group in [group for group, future in self._compiling.items() if future.done()]:
            future = self._compiling[group]
            if error := future.exception():
                self._fail(next(iter(group.sequences.values())), f"The grammar failed: {error}")
            else:
                self._enqueue(group, self._compiling.pop(group).result())

    def _enqueue(self, group: Group, grammars: dict[int, Grammar]) -> None:
        self.scheduler.add(group)
        if not group.prefill_only:
            choices = self.sampler.open(group.attempt, grammars)
            for sequence in group.sequences.values():
                sequence.choice = choices[sequence.index]

    def _schedule(self) -> list[Chunk]:
        work = math.inf
        if self.settings.max_num_batched_tokens is None:
            work = self._pace.budget(any(s.num_output for s in self.scheduler.running))
        chunks = self.scheduler.schedule(self._max_tokens, work)
        if not self._flight:
            self._drafter.fill(chunks, self._max_tokens)
        return chunks

    def _run(self, chunks: list[Chunk]) -> None:
        flight = self._flight
        drawn = flight.draws.tokens if flight else None
        drawn_rows = {row.sequence: i for i, row in enumerate(flight.rows)} if flight else {}
        hidden = self.runner.forward(build_batch(chunks, self.runner.backend, drawn, drawn_rows))
        self.scheduler.advance(chunks)
        self._land()

        rows = self._rows(chunks, hidden)
        rows.sort(key=lambda row: not row.sequence.choice.greedy)
        if (places := [row.place for row in rows]) != list(range(hidden.shape[0])):
            hidden = hidden[upload(places, np.int64, hidden.device)]
        logits = self.runner.logits(hidden) if rows else hidden
        if any(chunk.draft for chunk in chunks):
            return self._verify(rows, logits)
        work = 0.0
        if any(chunk.end - chunk.start > 1 for chunk in chunks):
            work = sum((chunk.end - chunk.start) * token_work(chunk.start) for chunk in chunks)
        self._flight = Flight(rows, self._draw(rows, logits), work)
        if not self._overlap:
            return self._land()
        for sequence, *_ in rows:
            if sequence.num_known + 1 < sequence.group.max_len:  # a last token is never computed
                sequence.num_known += 1

    def _rows(self, chunks: list[Chunk], hidden: Tensor) -> list[Row]:
        """The tokens to draw. Prompts are scored on the way, and those that draw none end."""
        rows, end = [], 0
        for chunk in chunks:
            sequence, start = chunk.sequence, end
            last = start + chunk.end - chunk.start - 1
            end = last + 1 + len(chunk.draft)
            if sequence.group.scores is not None and not sequence.finished:
                self._score_prompt(chunk, hidden[start:end])
            if sequence.finished or chunk.end < len(sequence.tokens):
                continue
            if sequence.group.prefill_only:
                self.prefilled.append(export_blocks(self.runner, sequence))
                self._finish(sequence)
            elif chunk.end >= sequence.group.max_len:
                self._emit(sequence, None, "length")
            else:
                for i, guess in enumerate((*chunk.draft, None)):
                    rows.append(Row(sequence, sequence.num_output + i, last + i, guess))
        return [row for row in rows if not row.sequence.finished]

    def _score_prompt(self, chunk: Chunk, hidden: Tensor) -> None:
        group = chunk.sequence.group
        prompt, count = group.attempt.prompt, group.attempt.params.prompt_logprobs or 0
        assert group.scores is not None
        end = min(chunk.end, len(prompt) - 1)
        while (start := len(group.scores)) < end:
            stop = min(end, start + max(1, SCORED_LOGITS // self.runner.logits_width))
            logits = self.runner.logits(hidden[start - chunk.start : stop - chunk.start])
            scores = self.sampler.score(logits, prompt[start + 1 : stop + 1], count)
            if any(math.isnan(score.logprob) for score in scores):
                return self._fail(chunk.sequence, NOT_FINITE)
            group.scores += scores

    def _draw(self, rows: list[Row], logits: Tensor) -> Draws:
        choices = [row.sequence.choice for row in rows]
        return self.sampler.sample(logits, choices, [row.position for row in rows])

    def _verify(self, rows: list[Row], logits: Tensor) -> None:
        """Draw in rounds: a row that depends on earlier tokens waits until they are accepted."""
        left = list(range(len(rows)))
        while left:
            due = [
                i
                for i in left
                if rows[i].position == rows[i].sequence.num_output
                or not rows[i].sequence.choice.reads_output
            ]
            now = [rows[i] for i in due]
            over = self._update(now, self._draw(now, logits[upload(due, np.int64, logits.device)]))
            over.update(row.sequence for row in rows if row.sequence.finished)
            left = [i for i in left if i not in due and rows[i].sequence not in over]

    def _land(self) -> None:
        """Read the step that is in flight, if there is one."""
        if flight := self._flight:
            self._flight = None
            self._update(flight.rows, flight.draws)
            since, self._busy_since = self._busy_since, time.perf_counter()
            if flight.work:
                self._pace.record(flight.work, self._busy_since - since)

    def _update(self, rows: list[Row], draws: Draws) -> set[Sequence]:
        """Append the drawn tokens. Returns the sequences whose further rows are void."""
        over = set()
        for row, (token, scores, error) in zip(rows, draws.read(), strict=True):
            sequence = row.sequence
            if sequence.finished or sequence in over:
                continue
            if error:
                self._fail(sequence, error)
                continue
            sequence.choice.append(token)
            sequence.tokens.append(token)
            sequence.num_known = len(sequence.tokens)
            if token == row.guess:
                sequence.num_computed += 1
            else:
                over.add(sequence)
            full: Reason = "length" if sequence.num_known >= sequence.group.max_len else None
            reason: Reason = "stop" if token in sequence.choice.stop_ids else full
            self._emit(sequence, token, reason, scores)
        return over

    def _emit(
        self, sequence: Sequence, token: int | None, reason: Reason, scores: Scores | None = None
    ) -> None:
        position = sequence.num_output - (token is not None)
        number, report = sequence.group.attempt.number, None if position else sequence.group.report
        self._out.append(Sampled(number, sequence.index, position, token, reason, scores, report))
        if reason:
            self._finish(sequence)

    def _fail(self, sequence: Sequence, error: str) -> None:
        number = sequence.group.attempt.number
        if not sequence.group.prefill_only:
            self._out.append(
                Sampled(number, sequence.index, sequence.num_output, None, error=error)
            )
        self.abort(number)

    def _finish(self, sequence: Sequence) -> None:
        group = sequence.group
        self.scheduler.remove(sequence)
        sequence.finished = True
        del group.sequences[sequence.index]
        if not group.sequences:
            del self.groups[group.attempt.number]
            if future := self._compiling.pop(group, None):
                future.cancel()
