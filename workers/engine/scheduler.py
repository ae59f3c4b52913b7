"""Spends each step's budget on tokens that are known but not computed.

There are no prefill and decode phases. A prompt, a cache hit, a preempted sequence and a resumed
one differ only in how far `num_computed` lags behind `num_known`.
"""

import itertools
import math
import time
from bisect import insort
from dataclasses import dataclass
from operator import attrgetter

from protocol.block_hash import extend_hashes
from protocol.messages import Load, PromptReport
from workers.engine.block_pool import BlockPool
from workers.engine.pace import MIN_CHUNK, token_work
from workers.engine.sequence import Group, Sequence

ORDER = attrgetter("order")


@dataclass(slots=True)
class Chunk:
    """One sequence's part in a step: its known tokens from `start` to `end`, then any draft."""

    sequence: Sequence
    start: int
    end: int
    draft: tuple[int, ...] = ()


class Scheduler:
    """A running sequence holds blocks for all its known tokens, and a waiting one holds none."""

    def __init__(self, pool: BlockPool, block_size: int, max_num_seqs: int, caching: bool) -> None:
        self.pool = pool
        self.block_size = block_size
        self.max_num_seqs = max_num_seqs
        self.caching = caching
        self.running: list[Sequence] = []  # both in order
        self.waiting: list[Sequence] = []
        self.totals = Load()
        self._arrivals = itertools.count()

    def add(self, group: Group) -> None:
        if not self.caching:
            # With a salt of its own, its choices still share their prompt, and nobody else does.
            group.salt = str(next(self._arrivals))
        hashes: list[bytes] = []
        extend_hashes(hashes, group.attempt.prompt, self.block_size, group.salt)
        for sequence in group.sequences.values():
            sequence.hashes = hashes.copy()
            sequence.order = (group.attempt.params.priority, next(self._arrivals))
            insort(self.waiting, sequence, key=ORDER)

    def remove(self, sequence: Sequence) -> None:
        if sequence.blocks:
            self._release(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def schedule(self, max_tokens: int, max_work: float = math.inf) -> list[Chunk]:
        """Single tokens first, so that streams never wait for prompts; then the rest, in order."""
        self._grow()
        streams = sum(sequence.num_pending == 1 for sequence in self.running)
        # However many streams there are, prompts get a share.
        work = max(max_work - streams, MIN_CHUNK, streams / 2)
        self._admit(min(max_tokens, streams + work))
        chunks = [Chunk(s, s.num_computed, s.num_known) for s in self.running if s.num_pending == 1]
        del chunks[max_tokens:]
        tokens = max_tokens - len(chunks)
        for sequence in self.running:
            if sequence.num_pending > 1 and tokens and work >= 1:
                start = sequence.num_computed
                count = math.ceil(min(sequence.num_pending, tokens, work / token_work(start)))
                chunks.append(Chunk(sequence, start, start + count))
                tokens -= count
                work -= count * token_work(start)
        return chunks

    def extend(self, sequence: Sequence, length: int) -> bool:
        """Give it room for `length` tokens, if enough blocks are free."""
        missing = -(-length // self.block_size) - len(sequence.blocks)
        blocks = self.pool.take(missing) if missing > 0 else []
        sequence.blocks.extend(blocks or ())
        return blocks is not None

    def advance(self, chunks: list[Chunk]) -> None:
        """The step is launched, so whatever is launched later can read its blocks."""
        for chunk in chunks:
            chunk.sequence.num_computed = chunk.end
            self.totals.computed_tokens += chunk.end - chunk.start + len(chunk.draft)
            if chunk.end >= (chunk.sequence.num_published + 1) * self.block_size:
                self._publish(chunk.sequence)

    def _grow(self) -> None:
        for sequence in self.running:  # preemption only ever shortens the list from its end
            while sequence.num_known > len(sequence.blocks) * self.block_size:
                if not self.extend(sequence, sequence.num_known) and self._preempt() is sequence:
                    break

    def _admit(self, budget: float) -> None:
        while self.waiting:
            first = self.waiting[0]
            ahead = (s for s in self.running if s.order < first.order or s.num_pending == 1)
            if sum(s.num_pending for s in ahead) >= budget:
                return
            outranks = bool(self.running) and first.order[0] < self.running[-1].order[0]
            if len(self.running) < self.max_num_seqs:
                found = self._find_prefix(first)
                if found is None:
                    return
                if self._start(first, found):
                    continue
            if not outranks:
                return
            self._preempt()

    def _find_prefix(self, sequence: Sequence) -> list[int] | None:
        """Its cached blocks, or None if it should wait for a running sequence to compute more."""
        group = sequence.group
        # The last token is always computed, for its logits; so are those still to be scored.
        usable = len(sequence.tokens) - 1
        if group.num_scored is not None:
            if any(other.group is group for other in self.running):
                return None
            usable = group.num_scored
        extend_hashes(sequence.hashes, sequence.tokens, self.block_size, group.salt)
        wanted = sequence.hashes[: usable // self.block_size]
        found = self.pool.find(wanted)
        at = len(found)
        coming = (s.hashes[at] for s in self.running if s.num_published <= at < len(s.hashes))
        return None if at < len(wanted) and wanted[at] in coming else found

    def _start(self, sequence: Sequence, found: list[int]) -> bool:
        needed = -(-sequence.num_known // self.block_size) - len(found)
        # A spare block for each running sequence, or the newcomer would soon be preempted.
        blocks = self.pool.take(needed, found, spare=len(self.running))
        if blocks is None:
            return False
        sequence.blocks.extend(blocks)
        sequence.num_published = len(found)
        sequence.num_computed = len(found) * self.block_size
        self.waiting.remove(sequence)
        insort(self.running, sequence, key=ORDER)
        group = sequence.group
        if group.report is None:
            cached = min(sequence.num_computed, len(group.attempt.prompt))
            group.report = PromptReport(cached, time.monotonic() - group.arrived, group.scores)
            self.totals.prefix_queries += len(group.attempt.prompt)
            self.totals.prefix_hits += cached
        return True

    def _preempt(self) -> Sequence:
        sequence = self.running[-1]
        self._release(sequence)
        insort(self.waiting, sequence, key=ORDER)
        self.totals.preemptions += 1
        return sequence

    def _release(self, sequence: Sequence) -> None:
        self._publish(sequence)
        self.pool.release(sequence.blocks, self.caching or len(sequence.group.sequences) > 1)
        self.running.remove(sequence)
        del sequence.blocks[:]
        sequence.num_computed = sequence.num_published = 0

    def _publish(self, sequence: Sequence) -> None:
        extend_hashes(sequence.hashes, sequence.tokens, self.block_size, sequence.group.salt)
        full = min(sequence.num_computed // self.block_size, len(sequence.hashes))
        for i in range(sequence.num_published, full):
            self.pool.publish(sequence.blocks[i], sequence.hashes[i])
        sequence.num_published = full
