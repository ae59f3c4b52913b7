"""A mixture of experts, grouped on the device: the host never learns which experts were chosen."""

from collections.abc import Iterable

import torch
import triton
import triton.language as tl
from torch import Tensor

from workers.backends.cuda import chain
from workers.backends.cuda.matmul import Groups, Matrix, multiply
from workers.backends.cuda.sampling import LOWEST_KEY, id_of, keys_of


def stack(experts: Iterable[tuple[Matrix, Matrix]], count: int) -> list[Matrix]:
    """All gated matrices as one, then all down matrices, holding one expert at a time besides."""

    def room(part: Tensor | None) -> Tensor | None:
        return None if part is None else part.new_empty(count, *part.shape)

    stacks: list[Matrix] = []
    for index, pair in enumerate(experts):
        stacks = stacks or [
            Matrix(
                m.weight.new_empty(count, *m.weight.shape),
                room(m.scales),
                room(m.bias),
                m.activation,
            )
            for m in pair
        ]
        for whole, matrix in zip(stacks, pair, strict=True):
            for name in ("weight", "scales", "bias"):
                if (part := getattr(matrix, name)) is not None:
                    getattr(whole, name)[index] = part
    return stacks


@triton.jit(do_not_specialize=["num_rows"])
def _route(
    logits: tl.tensor, shares: tl.tensor, members: tl.tensor, counts: tl.tensor,
    num_rows: tl.tensor, EXPERTS: tl.constexpr, ALL_EXPERTS: tl.constexpr, TOP_K: tl.constexpr,
    RENORMALIZE: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Enter choice `row * TOP_K + rank` in its expert's list, and store its share."""
    chain.start_next()
    chain.wait()
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    experts = tl.arange(0, ALL_EXPERTS)[None, :]
    inside = (rows < num_rows) & (experts < EXPERTS)
    x = tl.where(
        experts < EXPERTS, tl.load(logits + rows * EXPERTS + experts, inside, 0.0), -float("inf")
    )
    keys = tl.where(experts < EXPERTS, keys_of(x, experts), LOWEST_KEY)
    ranks = tl.full((ROWS, ALL_EXPERTS), TOP_K, tl.int32)
    for rank in range(TOP_K):
        best = experts == id_of(tl.max(keys, 1))[:, None]
        ranks, keys = tl.where(best, rank, ranks), tl.where(best, LOWEST_KEY, keys)
    weights = tl.exp(x - tl.max(x, 1)[:, None])
    if RENORMALIZE:
        weights = tl.where(ranks < TOP_K, weights, 0.0)
    choices, chosen = rows * TOP_K + ranks, inside & (ranks < TOP_K)
    tl.store(shares + choices, weights / tl.sum(weights, 1)[:, None], chosen)
    # Programs race for places in a list, but a row's bits do not depend on its place.
    places = tl.atomic_add(counts + tl.broadcast_to(experts, ranks.shape), 1, chosen, sem="relaxed")
    tl.store(members + experts * num_rows + places, choices, chosen)


@triton.jit(do_not_specialize=["num_rows"])
def _combine(
    results: tl.tensor, shares: tl.tensor, out: tl.tensor, num_rows: tl.tensor,
    WIDTH: tl.constexpr, TOP_K: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    chain.start_next()
    chain.wait()
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (rows < num_rows) & (columns < WIDTH)
    total = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    for rank in tl.static_range(TOP_K):
        choices = rows * TOP_K + rank
        result = tl.load(results + choices * WIDTH + columns, inside, 0.0).to(tl.float32)
        total += result * tl.load(shares + choices, rows < num_rows, 0.0)
    tl.store(out + rows * WIDTH + columns, total, inside)


def mix(
    x: Tensor, experts: list[Matrix], router_logits: Tensor, top_k: int, renormalize: bool
) -> Tensor:
    (gated, down), (rows, count) = experts, router_logits.shape
    shares = router_logits.new_empty(rows, top_k)
    members = x.new_empty(count, rows, dtype=torch.int32)
    counts = x.new_zeros(count, dtype=torch.int32)
    _route[(triton.cdiv(rows, 8),)](
        router_logits, shares, members, counts, rows, count,
        max(16, triton.next_power_of_2(count)), top_k, renormalize, 8, **chain.options(),
    )  # fmt: skip
    inner, results = x.new_empty(rows * top_k, gated.width), x.new_empty(rows * top_k, down.width)
    multiply(x, gated, None, inner, Groups(members, counts, top_k))
    multiply(inner, down, None, results, Groups(members, counts, 1))
    out = x.new_empty(rows, down.width)
    _combine[(triton.cdiv(rows, 8), triton.cdiv(down.width, 128))](
        results, shares, out, rows, down.width, top_k, 8, 128, **chain.options()
    )
    return out
