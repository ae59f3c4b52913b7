"""What all families share: embed, run the layers, project to logits, and hold the KV cache."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from protocol.errors import StartupError
from workers.backends.interface import Backend, Batch, Matrix, Norm, Weights
from workers.models.config import Config
from workers.models.layers import Layer, Linear, SelfAttention
from workers.models.tensors import FileTensors, RandomTensors
from workers.parallel import Group


class _Slabs(Sequence[Tensor]):
    """A tall matrix in parts that are each read anew, so that its file's pages leave in turn."""

    ROWS = 8192

    def __init__(self, read: Callable[[], Tensor]) -> None:
        self.read, self.starts = read, range(0, len(read()), self.ROWS)

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: Any) -> Any:
        return self.read()[self.starts[index] :][: self.ROWS]


class Decoder(ABC):
    """A family reads its config in `configure`, and its weights in `load`."""

    defaults: dict[str, Any] = {}  # what `transformers` assumes for keys that a config leaves out
    skipped = r".*\.rotary_emb\.inv_freq"  # stored tensors that are no weights of the text model

    width: int
    context: int  # the longest sequence that the model was made for
    layers: list[Layer]
    final_norm: Norm

    def __init__(
        self,
        config: dict[str, Any],
        tensors: FileTensors | RandomTensors,
        backend: Backend,
        group: Group,
    ) -> None:
        self.config = Config(self.defaults | config | (config.get("text_config") or {}))
        self.tensors, self.backend, self.group = tensors, backend, group
        self.vocab_size = self.config.size("vocab_size")
        self.parameter_counts: dict[str, int] = {}
        self.config.require("is_causal", True)
        self.config.require("per_layer_config", {})
        self.configure()
        self.load()
        tensors.check_all_read()
        self.attentions = [layer for layer in self.layers if isinstance(layer, SelfAttention)]
        self.ropes = list(dict.fromkeys(layer.rope for layer in self.attentions if layer.rope))

    @abstractmethod
    def configure(self) -> None: ...

    @abstractmethod
    def load(self) -> None: ...

    @classmethod
    def rename(cls, name: str) -> str | None:
        """A stored tensor's name as `load` spells it, or None to skip it."""
        return None if re.fullmatch(cls.skipped, name) else name

    def read(self, name: str, *shape: int, packed: bool = False) -> Tensor:
        per_element = 2 * name.endswith("_blocks") if packed else 1  # MXFP4's scales don't count
        self.parameter_counts[name] = torch.Size(shape).numel() * per_element
        return self.tensors.read(name, *shape, packed=packed)

    def vector(self, name: str, size: int) -> Tensor:
        return self.read(name, size).to(self.backend.device, torch.float32, copy=True)

    def linear(self, name: str, height: int, width: int, bias: bool = False) -> Linear:
        weight = self.read(f"{name}.weight", height, width)
        return Linear(weight, self.read(f"{name}.bias", height) if bias else None)

    def load_embeddings(self, name: str) -> None:
        def table(name: str) -> _Slabs:
            return _Slabs(lambda: self.read(name, self.vocab_size, self.width))

        head, tied = "lm_head.weight", self.config.flag("tie_word_embeddings")
        if tied and head in self.tensors:
            if name not in self.tensors:
                name = head
            elif all(map(torch.equal, table(head), table(name))):
                del self.parameter_counts[head]
            else:
                raise StartupError(
                    f"`{head}` differs from `{name}`. "
                    "Set `tie_word_embeddings` to false in config.json."
                )
        self.embeddings: Matrix = self.backend.pack(Weights(table(name)))
        self.head: Matrix = self.embeddings
        if not tied:
            weights = Weights(table(head))
            self.head = self.backend.pack(weights) if self.group.index == 0 else None

    def allocate(self, num_blocks: int, max_model_len: int) -> None:
        tables = {rope: rope.table(max_model_len).to(self.backend.device) for rope in self.ropes}
        for layer in self.attentions:
            layer.cache = layer.new_cache(num_blocks)
            layer.heads = replace(layer.heads, rope=tables[layer.rope] if layer.rope else None)

    def embed(self, batch: Batch) -> Tensor:
        return self.backend.embed(batch.token_ids, self.embeddings)

    def forward(self, batch: Batch) -> Tensor:
        x = self.embed(batch)
        for layer in self.layers:
            x = layer(x, batch)
        return x

    def logits(self, hidden: Tensor) -> Tensor:
        return self.backend.logits(hidden, self.head, self.final_norm)
