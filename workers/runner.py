"""One rank of a loaded model with its KV cache: what the engine runs its steps on."""

import hashlib
from collections.abc import Callable, Iterator
from enum import IntEnum
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, Self

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from protocol.checkpoint import end_token_ids, read_json
from protocol.errors import StartupError
from protocol.messages import Rank
from protocol.settings import ModelSettings
from workers import memory
from workers.backends import create_backend
from workers.backends.interface import Batch
from workers.engine.drafts import CHEAP_ROWS
from workers.models import check_architecture
from workers.models.decoder import Decoder
from workers.models.tensors import FileTensors, RandomTensors
from workers.parallel import Group

ALONE = Rank()
STEP_TOKENS = {"cpu": 2048, "cuda": 8192}
SAMPLER_COPIES = 4  # of a step's logits: themselves, processed, logprobs and scratch
GRAPH_RESERVE = 2**29  # for CUDA graphs and their activations


class Call(IntEnum):
    """What rank 0 tells the others to do next."""

    FORWARD = 0
    READ_BLOCKS = 1
    WRITE_BLOCKS = 2


class Runner:
    def __init__(
        self,
        settings: ModelSettings,
        folder: Path,
        rank: Rank = ALONE,
        progress: Callable[[float], None] | None = None,
    ) -> None:
        config = read_json(folder, "config.json")
        family: type[Decoder] = resolve_name(check_architecture(config))
        self.end_token_ids = tuple(sorted(end_token_ids(folder)))
        self._progress, self._percent = progress, 0
        tensors = FileTensors(folder, family.rename, self._loaded)
        self._start(settings, config, tensors, rank)

    @classmethod
    def random(cls, settings: ModelSettings, config: dict[str, Any]) -> Self:
        """Seeded random weights for a `config.json`, in its type or else bfloat16."""
        runner = cls.__new__(cls)
        ends = config.get("eos_token_id")
        runner.end_token_ids = (ends,) if isinstance(ends, int) else tuple(ends or ())
        dtype = getattr(torch, config.get("dtype") or config.get("torch_dtype") or "bfloat16")
        runner._start(settings, config, RandomTensors(dtype), ALONE)
        return runner

    def _start(
        self,
        settings: ModelSettings,
        config: dict[str, Any],
        tensors: FileTensors | RandomTensors,
        rank: Rank,
    ) -> None:
        family: type[Decoder] = resolve_name(check_architecture(config))
        dtype = tensors.dtype if settings.dtype == "auto" else getattr(torch, settings.dtype)
        self.backend = backend = create_backend(settings, dtype)
        self.settings = replace(settings, device=backend.device.type)
        if backend.device.type == "cuda" and not torch.cuda.is_available():
            raise StartupError("device is cuda, but this build of torch finds no GPU.")
        if backend.name == "reference" and settings.threads_per_worker:
            torch.set_num_threads(settings.threads_per_worker)
        self.max_batched_tokens = (
            settings.max_num_batched_tokens or STEP_TOKENS[backend.device.type]
        )
        self.group = Group(rank, backend.device, settings.deterministic)

        per_weight = 1.125 if settings.quantization else dtype.itemsize  # int8 has scales too
        self._weight_bytes = sum(
            size * (per_weight / stored.itemsize if stored.is_floating_point else 1) / rank.size
            for stored, size in tensors.sizes.items()
        )
        memory.check_weights_fit(self._weight_bytes, self._free_bytes())
        try:
            self.model = family(config, tensors, backend, self.group)
            self.logits_width = self.model.vocab_size
            self.num_parameters = sum(self.model.parameter_counts.values())
            plan = self._plan_cache()
            self.num_blocks, self.max_model_len = plan.num_blocks, plan.max_model_len
            self.model.allocate(self.num_blocks, self.max_model_len)
            max_blocks = -(-self.max_model_len // backend.block_size)
            self._forward = backend.capture(self.model.forward, settings.max_num_seqs, max_blocks)
        except (torch.OutOfMemoryError, MemoryError) as error:
            raise StartupError(
                f"Too little memory on the {backend.device.type} to load and warm up the model. "
                "Lower gpu_memory_utilization, max_num_batched_tokens or max_num_seqs, or raise "
                f"tensor_parallel_size. ({str(error).partition('. ')[0]})"
            ) from error
        self.warnings = (*backend.warnings, *plan.warnings)
        self.fingerprint = self._fingerprint(tensors.identity(), dtype)

    def _loaded(self, fraction: float) -> None:
        if int(fraction * 100) > self._percent:
            self._percent = int(fraction * 100)
            # Other replicas load at the same time, so what was free at the start may be gone.
            memory.check_weights_fit(self._weight_bytes * (1 - fraction), self._free_bytes())
            if self._progress:
                self._progress(fraction)

    def _free_bytes(self) -> int:
        if self.backend.device.type == "cuda":
            cached = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
            return torch.cuda.mem_get_info()[0] + cached
        return memory.host_available() - memory.HOST_RESERVE

    def _plan_cache(self) -> memory.CachePlan:
        length = memory.wanted_length(self.settings, self.model.context)
        room = self._gpu_room(length) if self.backend.device.type == "cuda" else self._free_bytes()
        block_bytes = sum(layer.new_cache(1).nbytes for layer in self.model.attentions)
        # Every rank must come to the same plan, so each takes the worst of all.
        rooms, sizes = self.group.gather(torch.tensor([room, block_bytes])).T.tolist()
        self._block_bytes = max(sizes)
        return memory.plan_cache(
            self.settings, length, self.backend.block_size, self._block_bytes, min(rooms)
        )

    def _gpu_room(self, length: int) -> int:
        """What is left for the cache, after running the largest step that can come."""
        tokens, block_size = self.max_batched_tokens, self.backend.block_size
        rows = min(max(self.settings.max_num_seqs, CHEAP_ROWS["cuda"]), tokens)
        batch = _largest_batch(tokens, length, block_size, self.backend.device)
        self.model.allocate(batch.block_tables.shape[1], length)
        torch.cuda.reset_peak_memory_stats()
        hidden = self.model.forward(batch)
        if self.group.index == 0:
            self.model.logits(hidden[:rows])
        working = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
        working += (SAMPLER_COPIES - 1) * rows * self.logits_width * 4 + GRAPH_RESERVE
        del hidden
        self.model.allocate(1, length)
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info()
        if self.settings.kv_cache_memory_bytes is None:
            allowed = int(total * self.settings.gpu_memory_utilization)
            free = min(free, allowed - torch.cuda.memory_reserved())
        return free - working

    def _fingerprint(self, weights: str, dtype: torch.dtype) -> str:
        """Equal for two workers only if they give the same bits."""
        settings, here = self.settings, Path(__file__).parent
        code = [here / "parallel.py", *here.glob("models/*.py"), *here.glob("sampling/*.py")]
        ropes = [rope.scaled(self.max_model_len) for rope in self.model.ropes]
        facts = (
            weights,
            sorted(self.model.config.values.items()),
            [(frequencies.tolist(), amplitude) for frequencies, amplitude in ropes],
            (self.backend.name, self.backend.build, dtype, settings.quantization),
            (self.group.size, settings.deterministic),
            [path.read_bytes() for path in sorted(code)],
        )
        own = torch.tensor(list(hashlib.sha256(repr(facts).encode()).digest()))
        # Ranks may differ in their instruction set or card, and each has a say in the bits.
        return "fp_" + hashlib.sha256(self.group.gather(own).numpy().tobytes()).hexdigest()[:12]

    def forward(self, batch: Batch) -> Tensor:
        """Hidden states [tokens, width] before the final norm, valid until the next call."""
        if self.group.size > 1:
            sizes = (len(batch.token_ids), *batch.block_tables.shape)
            self._announce(Call.FORWARD, *sizes, batch.max_query_len, batch.max_seq_len)
            per_token = (batch.token_ids, batch.positions, batch.slot_mapping)
            per_sequence = (batch.query_starts, batch.seq_lens, batch.block_tables.flatten())
            self.group.broadcast(torch.cat((*per_token, *per_sequence)))
        return self._forward(batch)

    def logits(self, hidden: Tensor) -> Tensor:
        """Float32 [rows, logits_width]. Rank 0 computes them alone."""
        return self.model.logits(hidden)

    def read_blocks(self, blocks: list[int]) -> np.ndarray:
        """The blocks' keys and values as uint8 [blocks, ranks, bytes]."""
        self._announce(Call.READ_BLOCKS, len(blocks))
        return self._read_blocks(torch.tensor(blocks, dtype=torch.int64)).numpy()

    def write_blocks(self, blocks: list[int], data: np.ndarray) -> None:
        """Store what `read_blocks` gave on a runner with the same fingerprint."""
        shaped = data.reshape(len(blocks), self.group.size, self._block_bytes)
        self._announce(Call.WRITE_BLOCKS, len(blocks))
        self._write_blocks(torch.tensor(blocks, dtype=torch.int64), torch.tensor(shaped))

    def _read_blocks(self, blocks: Tensor) -> Tensor:
        blocks = self.group.broadcast(blocks).to(self.backend.device)
        data = torch.zeros(len(blocks), self._block_bytes, dtype=torch.uint8)
        for cache, part in self._layer_bytes(data):
            part.copy_(cache[blocks])
        return self.group.gather(data).transpose(0, 1).contiguous()

    def _write_blocks(self, blocks: Tensor, data: Tensor) -> None:
        blocks = self.group.broadcast(blocks).to(self.backend.device)
        for cache, part in self._layer_bytes(self.group.broadcast(data)[:, self.group.index]):
            cache[blocks] = part.to(self.backend.device)

    def _layer_bytes(self, data: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Each layer's cache as bytes, with its columns of `data`. A smaller share leaves some."""
        caches = [layer.cache.flatten(1).view(torch.uint8) for layer in self.model.attentions]
        return zip(caches, data.split(caches[0].shape[1], 1), strict=False)

    def _announce(self, call: Call, *sizes: int) -> None:
        self.group.broadcast(torch.tensor([call, *sizes, 0, 0, 0, 0][:6]))

    def follow(self) -> None:
        """On ranks above 0: do what rank 0 does, until a peer dies and this raises."""
        while True:
            call, count, *sizes = self.group.broadcast(torch.empty(6, dtype=torch.int64)).tolist()
            if call == Call.FORWARD:
                self._forward(self._receive_batch(count, *sizes))
            elif call == Call.READ_BLOCKS:
                self._read_blocks(torch.empty(count, dtype=torch.int64))
            else:
                data = torch.empty(count, self.group.size, self._block_bytes, dtype=torch.uint8)
                self._write_blocks(torch.empty(count, dtype=torch.int64), data)

    def _receive_batch(
        self, tokens: int, sequences: int, width: int, max_query_len: int, max_seq_len: int
    ) -> Batch:
        sizes = [tokens, tokens, tokens, sequences + 1, sequences, sequences * width]
        flat = torch.empty(sum(sizes), dtype=torch.int32, device=self.backend.device)
        ids, positions, slots, starts, lengths, tables = self.group.broadcast(flat).split(sizes)
        tables = tables.view(sequences, width)
        return Batch(ids, positions, slots, starts, lengths, tables, max_query_len, max_seq_len)


def _largest_batch(tokens: int, max_len: int, block_size: int, device: torch.device) -> Batch:
    """A step of `tokens` in the longest sequences allowed, which all share the same blocks."""
    length = min(tokens, max_len)
    ids = torch.arange(tokens, dtype=torch.int32, device=device)
    starts = torch.cat((ids[::length], ids[-1:] + 1))
    tables = ids[: -(-length // block_size)].repeat(len(starts) - 1, 1)
    lengths = starts[1:] - starts[:-1]
    return Batch(ids * 0, ids % length, ids % length, starts, lengths, tables, length, length)
