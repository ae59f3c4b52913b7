"""Turns timed replies into figures, and figures into a table."""

import statistics
import time
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
from rich.markup import escape
from rich.table import Table

from baton.bench.workloads import Workload

# The figures that only some runs have, with their headings.
EXTRAS = {
    "bandwidth_percent": "% of\nbandwidth",
    "peak_percent": "% of\npeak",
    "router_us_per_token": "router\nµs/token",
    "postprocess_us_per_token": "postprocess\nµs/token",
}


class BenchError(Exception):
    """A run cannot give a true figure."""


@dataclass
class Reply:
    """One request, in seconds of `perf_counter`."""

    start: float = field(default_factory=time.perf_counter)
    first: float = 0
    end: float = 0
    chunks: list[float] = field(default_factory=list)  # when each piece of text came
    prompt_tokens: int = 0
    tokens: int = 0


@dataclass
class Run:
    replies: list[Reply]
    extras: dict[str, float] = field(default_factory=dict)


@dataclass
class Result:
    """One workload on one server. Rates are the median run's; latencies are of all runs."""

    workload: str
    server: str
    tokens_per_second: float
    runs: list[float]
    first_token_ms: dict[str, float]
    between_tokens_ms: dict[str, float]
    short_answers: int  # that ended before `max_tokens` in spite of `ignore_eos`
    extras: dict[str, float]


def tokens_per_second(work: Workload, replies: list[Reply]) -> float:
    start, end = min(r.start for r in replies), max(r.end for r in replies)
    if work.counts == "decode":
        return sum(r.tokens - 1 for r in replies) / (end - min(r.first for r in replies))
    tokens = sum(r.prompt_tokens if work.counts == "prompt" else r.tokens for r in replies)
    return tokens / (end - start)


def _spread(seconds: list[float]) -> dict[str, float]:
    if not seconds:
        return {}
    p50, p99, most = (np.percentile(seconds, (50, 99, 100)) * 1000).tolist()
    return {"p50": p50, "p99": p99, "max": most}


def summarize(name: str, work: Workload, server: str, runs: list[Run]) -> Result:
    rates = [tokens_per_second(work, run.replies) for run in runs]
    replies = [reply for run in runs for reply in run.replies]
    return Result(
        name,
        server,
        statistics.median(rates),
        rates,
        _spread([r.first - r.start for r in replies]),
        _spread([b - a for r in replies for a, b in pairwise(r.chunks)]),
        0 if work.chat else sum(r.tokens < work.max_tokens for r in replies),
        {key: statistics.median(run.extras[key] for run in runs) for key in runs[0].extras},
    )


def table(results: list[Result]) -> Table:
    """Each workload's servers stand together, with their rate as a ratio to the last one's."""
    last = {result.workload: result for result in results}
    compared = len(last) < len(results)
    extras = [key for key in EXTRAS if any(key in result.extras for result in results)]
    headings = ["tokens/s", *["ratio"] * compared, "first, ms\np50/p99", "gap, ms\np50/p99/max"]
    shown = Table(box=None, pad_edge=False)
    for heading in ("workload", *["server"] * compared):
        shown.add_column(heading, overflow="fold")
    for heading in (*headings, *(EXTRAS[key] for key in extras)):
        shown.add_column(heading, justify="right", overflow="fold")
    for result in results:
        rate, base = result.tokens_per_second, last[result.workload].tokens_per_second
        shown.add_row(
            result.workload,
            *[escape(result.server.removeprefix("http://"))] * compared,
            f"{rate:,.1f}" + "*" * bool(result.short_answers),
            *[f"{rate / base:.2f}x" if base else ""] * compared,
            "/".join(f"{result.first_token_ms[key]:.0f}" for key in ("p50", "p99")),
            "/".join(f"{value:.0f}" for value in result.between_tokens_ms.values()),
            *(f"{result.extras[key]:.0f}" if key in result.extras else "" for key in extras),
        )
    if any(result.short_answers for result in results):
        shown.caption = "* Some answers ended early: this server did less work than was asked."
    return shown
