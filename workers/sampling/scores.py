"""Logprobs as they are reported: a token's own, its rank, and the likeliest tokens."""

import numpy as np
import torch
from torch import Tensor

from protocol.messages import Scores
from workers.backends.interface import Backend

FLOOR = -9999.0  # JSON has no -inf


def measure(backend: Backend, logprobs: Tensor, tokens: Tensor, count: int) -> list[Tensor]:
    """On the device, what `to_scores` reads."""
    own = logprobs.gather(1, tokens[:, None])
    lower_id = torch.arange(logprobs.shape[1], device=logprobs.device) < tokens[:, None]
    ahead = (logprobs > own) | (lower_id & (logprobs == own))
    count = min(count, logprobs.shape[1])
    top = backend.top(logprobs, count) if count else tokens.new_empty(len(tokens), 0)
    ranks = ahead.sum(1, dtype=torch.int32) + 1
    return [own[:, 0].clamp(min=FLOOR), ranks, top, logprobs.gather(1, top).clamp(min=FLOOR)]


def to_scores(measured: list[np.ndarray], counts: list[int]) -> list[Scores]:
    own, ranks, top, values = measured
    return [
        Scores(logprob, rank, top[i, :count].tolist(), values[i, :count].tolist())
        for i, (logprob, rank, count) in enumerate(
            zip(own.tolist(), ranks.tolist(), counts, strict=True)
        )
    ]
