"""Turns a step's chunks into the tensors that the model reads."""

from itertools import pairwise

import numpy as np
from torch import Tensor

from workers.backends.interface import Backend, Batch
from workers.engine.scheduler import Chunk
from workers.engine.sequence import Sequence
from workers.sampling.transfer import upload


def build_batch(
    chunks: list[Chunk], backend: Backend, drawn: Tensor | None, drawn_rows: dict[Sequence, int]
) -> Batch:
    """A token that the host has not read yet is taken from its row of `drawn`, on the device."""
    size = backend.block_size
    tables = np.zeros((len(chunks), max(len(c.sequence.blocks) for c in chunks)), np.int32)
    token_ids: list[int] = []
    positions: list[int] = []
    slots: list[int] = []
    starts, lengths, unread = [0], [], []
    for row, chunk in enumerate(chunks):
        tokens, blocks = chunk.sequence.tokens, chunk.sequence.blocks
        token_ids += tokens[chunk.start : chunk.end]
        if chunk.end > len(tokens):
            unread.append((len(token_ids), drawn_rows[chunk.sequence]))
            token_ids.append(0)
        token_ids += chunk.draft
        span = range(chunk.start, chunk.end + len(chunk.draft))
        positions += span
        slots += [blocks[at // size] * size + at % size for at in span]
        starts.append(len(token_ids))
        lengths.append(span.stop)
        tables[row, : len(blocks)] = blocks

    def tensor(values: list[int] | np.ndarray) -> Tensor:
        return upload(values, np.int32, backend.device)

    ids = tensor(token_ids)
    if unread and drawn is not None:
        places, sources = upload(unread, np.int64, backend.device).unbind(1)
        ids[places] = drawn[sources].int()
    return Batch(
        token_ids=ids,
        positions=tensor(positions),
        slot_mapping=tensor(slots),
        query_starts=tensor(starts),
        seq_lens=tensor(lengths),
        block_tables=tensor(tables),
        max_query_len=max(end - start for start, end in pairwise(starts)),
        max_seq_len=max(lengths),
    )
