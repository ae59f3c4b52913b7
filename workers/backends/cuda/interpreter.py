"""Makes Triton's interpreter a fair stand-in for a GPU in tests of bit stability."""

from typing import Any

import numpy as np
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle


def _dot(_: Any, a: Any, b: Any, accumulator: Any, *options: Any) -> Any:
    operands = (np.ascontiguousarray(operand.data, np.float32) for operand in (a, b))
    product = np.einsum("ik,kj->ij", *operands)
    return TensorHandle(product + accumulator.data, accumulator.dtype.scalar)


def sum_dots_in_order() -> None:
    """Its own `tl.dot` calls BLAS, where a row's bits depend on the row's place in the tile."""
    InterpreterBuilder.create_dot = _dot
