"""Makes Triton's interpreter a fair stand-in for a GPU in tests of bit stability."""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle, interpreter_builder


def _dot(_: Any, a: Any, b: Any, accumulator: Any, *options: Any) -> Any:
    """Like a tensor core, it adds the products of 16 at a time to the accumulator."""
    left, right = (np.ascontiguousarray(operand.data, np.float32) for operand in (a, b))
    total = accumulator.data.copy()
    for k in range(0, len(right), 16):
        total += np.einsum("ik,kj->ij", left[:, k : k + 16], right[k : k + 16])
    return TensorHandle(total, accumulator.dtype.scalar)


def prepare_interpreter() -> None:
    # Its own `tl.dot` calls BLAS, where a row's bits depend on the row's place in the tile.
    InterpreterBuilder.create_dot = _dot
    # Overflow checks take a quarter of its time, and without `debug` their result is dropped.
    interpreter_builder.options = replace(interpreter_builder.options, sanitize_overflow=False)
    # Padding holds anything, and a GPU does not remark on overflow or NaN.
    warnings.filterwarnings("ignore", category=RuntimeWarning, module="triton.runtime.interpreter")
