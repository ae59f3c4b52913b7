"""CUDA graphs for small steps, which would otherwise wait for Python to launch their kernels.

A step is copied into static buffers and padded to the next captured number of tokens. Padding
tokens belong to no sequence and have slot -1, and padding sequences have no tokens. Since no launch
depends on lengths, one graph serves decode, drafts and short prompts alike.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from workers.backends.interface import Backend, Batch, Forward

SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 256, 320, 384, 448, 512)


class Graphs:
    """A `Forward`. With no GPU it pads all the same, and calls the model in place of a replay."""

    def __init__(
        self, backend: Backend, forward: Forward, max_num_seqs: int, max_blocks: int
    ) -> None:
        self.forward, device, longest = forward, backend.device, max_blocks * backend.block_size
        enough = next((size for size in SIZES if size >= max(64, max_num_seqs)), SIZES[-1])

        def zeros(*shape: int) -> Tensor:
            return torch.zeros(shape, dtype=torch.int32, device=device)

        ids, positions, slots = zeros(enough), zeros(enough), zeros(enough) - 1
        starts, lengths = zeros(enough + 1), zeros(enough)
        tables = zeros(min(enough, max_num_seqs), max_blocks)
        self.batches: dict[int, Batch] = {}
        for size in SIZES[: SIZES.index(enough) + 1]:
            seqs = min(size, max_num_seqs)
            self.batches[size] = Batch(
                ids[:size], positions[:size], slots[:size],
                starts[: seqs + 1], lengths[:seqs], tables[:seqs], size, longest,
            )  # fmt: skip
        self.replays: dict[int, tuple[Callable[[], None], Tensor]] = {}
        if device.type == "cuda":
            self._capture()

    def _capture(self) -> None:
        # Graphs never run at once, so they share memory. The largest goes first, and sizes it.
        pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        for size, batch in reversed(self.batches.items()):
            # Compiling, and the first use of cuBLAS or NCCL on a stream, cannot be captured.
            with torch.cuda.stream(stream):
                self.forward(batch)
            graph = torch.cuda.CUDAGraph()
            # NCCL's watchdog calls CUDA from its own thread, which the default mode forbids.
            with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                hidden = self.forward(batch)
            self.replays[size] = graph.replay, hidden

    def __call__(self, batch: Batch) -> Tensor:
        tokens, seqs = len(batch.token_ids), len(batch.seq_lens)
        size = next((size for size in self.batches if size >= tokens), None)
        if size is None:
            return self.forward(batch)
        padded = self.batches[size]
        # What earlier steps left in the padding is valid, and so harmless.
        padded.token_ids[:tokens] = batch.token_ids
        padded.positions[:tokens] = batch.positions
        padded.slot_mapping[:tokens] = batch.slot_mapping
        padded.slot_mapping[tokens:].fill_(-1)
        padded.query_starts[:seqs] = batch.query_starts[:seqs]
        padded.query_starts[seqs:].fill_(tokens)
        padded.seq_lens[:seqs] = batch.seq_lens
        width = min(batch.block_tables.shape[1], padded.block_tables.shape[1])
        padded.block_tables[:seqs, :width] = batch.block_tables[:, :width]
        if not self.replays:
            return self.forward(padded)[:tokens]
        replay, hidden = self.replays[size]
        replay()
        return hidden[:tokens]
