"""Moves a prompt's KV blocks out of one engine, and into the prefix cache of another."""

from typing import NamedTuple

import numpy as np

from workers.engine.block_pool import BlockPool
from workers.engine.sequence import Sequence
from workers.runner import Runner


class PromptBlocks(NamedTuple):
    attempt: int
    cached_tokens: int
    hashes: list[bytes]
    data: np.ndarray  # a row for each hash


def export_blocks(runner: Runner, sequence: Sequence) -> PromptBlocks:
    """All that a cache hit can use: the full blocks before the last token."""
    group, count = sequence.group, (len(sequence.tokens) - 1) // runner.backend.block_size
    assert group.report is not None
    data = runner.read_blocks(sequence.blocks[:count].tolist()) if count else np.empty(0)
    cached_tokens = group.report.cached_tokens
    return PromptBlocks(group.attempt.number, cached_tokens, sequence.hashes[:count], data)


def import_blocks(runner: Runner, pool: BlockPool, hashes: list[bytes], data: np.ndarray) -> None:
    """Cache those that are missing, as far as there is room. No sequence is preempted for it."""
    found = pool.take(0, pool.find(hashes)) or []  # held, or the new ones could evict them
    new = pool.take(min(len(hashes) - len(found), pool.num_free)) or []
    if new:
        runner.write_blocks(new, data[len(found) : len(found) + len(new)])
    for block, block_hash in zip(new, hashes[len(found) :], strict=False):
        pool.publish(block, block_hash)
    pool.release(found + new)
