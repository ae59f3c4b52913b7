"""Replays a small step's kernel calls without running the model's Python again.

Weights streaming through the caches leave the interpreter cold for every op, which costs a tenth
of a small model's step. So the first step with each number of tokens is recorded as a list of
calls on fixed buffers. Kernels read sequences and lengths from the batch, so these may change.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from workers.backends.interface import Batch, Forward

# What a model or an op may do with torch and still be replayed.
IN_PLACE = {"add_", "mul_"}
NO_VALUES = {"__get__", "__len__", "data_ptr", "is_contiguous", "stride"}


class Recording(TorchFunctionMode):
    """Stands in for the library and, while entered, sees every torch function of its thread."""

    def __init__(self, library: Any) -> None:
        super().__init__()
        self.complete = True
        self._library = library
        self._calls: list[tuple[Callable[..., Any], tuple[Any, ...]]] = []
        self._free: defaultdict[tuple[int, ...], list[Tensor]] = defaultdict(list)

    def record(self, forward: Forward, batch: Batch) -> Tensor:
        self._ids, self._positions = batch.token_ids.clone(), batch.positions.clone()
        with self:
            self._result = forward(replace(batch, token_ids=self._ids, positions=self._positions))
        return self._result

    def replay(self, batch: Batch) -> Tensor:
        self._ids.copy_(batch.token_ids)
        self._positions.copy_(batch.positions)
        for function, arguments in self._calls:
            function(*arguments)
        return self._result

    def __getattr__(self, name: str) -> Callable[..., Any]:
        function = getattr(self._library, name)

        def call(*arguments: Any) -> Any:
            self._calls.append((function, arguments))
            return function(*arguments)

        return call

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.empty and not kwargs:
            return self._lend(args)
        if func.__name__ in IN_PLACE and not kwargs:
            self._calls.append((func, tuple(a[:] if isinstance(a, Tensor) else a for a in args)))
        elif func.__name__ not in NO_VALUES:
            self.complete = False
        return func(*args, **kwargs or {})

    def _lend(self, shape: tuple[int, ...]) -> Tensor:
        """A buffer comes back when the model drops it, so a few serve all layers and stay hot."""
        free = self._free[shape]
        buffer = free.pop() if free else torch.empty(shape)
        view = buffer[:]
        weakref.finalize(view, free.append, buffer)
        return view
