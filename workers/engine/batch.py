"""Turns a step's chunks into the tensors that the model reads."""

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
    tables = np.zeros((len(chunks), max(len(c.sequence.blocks) for c in chunks)), np.int32)
    token_ids: list[int] = []
    starts, lengths, unread = [0], [], []
    for row, chunk in enumerate(chunks):
        sequence = chunk.sequence
        token_ids += sequence.tokens[chunk.start : chunk.end]
        if chunk.end > len(sequence.tokens):
            unread.append((len(token_ids), drawn_rows[sequence]))
            token_ids.append(0)
        token_ids += chunk.draft
        starts.append(len(token_ids))
        lengths.append(chunk.end + len(chunk.draft))
        tables[row, : len(sequence.blocks)] = sequence.blocks

    counts = np.diff(starts)
    rows = np.arange(len(chunks)).repeat(counts)
    positions = np.arange(len(token_ids)) + np.subtract(lengths, starts[1:])[rows]
    blocks, offsets = np.divmod(positions, backend.block_size)
    slots = tables[rows, blocks] * backend.block_size + offsets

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
        max_query_len=int(counts.max()),
        max_seq_len=max(lengths),
    )
