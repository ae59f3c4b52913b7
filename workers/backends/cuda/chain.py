"""How a step's kernels follow each other. From Hopper on, each starts before the last has ended.

    norm    │ wait ░░░│ work │
    matmul    │ prefetch weights ░│ work ...

That hides the launch, and lets a matmul fetch weights while the small kernels before it run. A
kernel launched with `options()` must call `wait` before it reads an input, writes, or returns.
"""

from functools import cache

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq


@triton.constexpr_function
def _chained() -> bool:
    return not triton.knobs.runtime.interpret and cuda_capability_geq(9)


@cache
def options() -> dict[str, bool]:
    """Multiplies never fuse with adds, since the compiler's choice would vary with the tile."""
    return {"enable_fp_fusion": False, "launch_pdl": _chained()}


@triton.jit
def start_next() -> None:
    if _chained():
        gdc_launch_dependents()


@triton.jit
def wait() -> None:
    """Until every earlier kernel has ended."""
    if _chained():
        gdc_wait()


@triton.jit
def prefetch(starts: tl.tensor, size: tl.tensor) -> None:
    """Ask for so many bytes from each address, into the L2 cache. Both are multiples of 128."""
    if _chained():
        # Every thread makes a request, so they divide the rows rather than repeat each other.
        PARTS: tl.constexpr = max(1, tl.extra.cuda.num_threads() // starts.shape[0])
        size //= PARTS
        parts = starts.to(tl.int64)[:, None] + tl.arange(0, PARTS)[None, :] * size
        tl.inline_asm_elementwise(
            "cp.async.bulk.prefetch.L2.global [$1], $2; // $0", "=r,l,r", [parts, size],
            tl.int32, is_pure=False, pack=1,
        )  # fmt: skip
