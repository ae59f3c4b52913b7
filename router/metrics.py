"""Prometheus metrics: vLLM's names, so that its dashboards work, and Baton's own.

What moves with every token is kept in plain numbers, which cost far less than the client
library's locked ones, and becomes metrics when scraped.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate
from typing import TYPE_CHECKING

import prometheus_client
from prometheus_client import CollectorRegistry, Counter, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

from protocol.messages import Delta, Load
from router.pool.member import Member

if TYPE_CHECKING:
    from router.pool.job import Job
    from router.pool.pool import Pool

LABELS = ("model_name", "engine")
SECONDS = (0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 0.75, 1.0, 2.5, 5.0, 10.0)
BOUNDS = (*SECONDS, 20.0, 40.0, 80.0, 160.0, 640.0, 2560.0)
COUNTERS = {
    "prompt_tokens": "Prompt tokens, once for each prompt.",
    "generation_tokens": "Output tokens.",
    "prefix_cache_queries": "Tokens looked up in the prefix cache.",
    "prefix_cache_hits": "Tokens found there.",
    "num_preemptions": "Sequences put back to wait for KV blocks.",
}
HISTOGRAMS = {
    "time_to_first_token_seconds": "From a request's arrival to a choice's first token.",
    "inter_token_latency_seconds": "Between a choice's tokens.",
    "e2e_request_latency_seconds": "From a request's arrival to a choice's end.",
    "request_queue_time_seconds": "In a worker's queue, before the first step.",
}
GAUGES = {
    "num_requests_running": "Sequences in a worker's batch.",
    "num_requests_waiting": "Sequences in a worker's queue.",
    "kv_cache_usage_perc": "The share of KV blocks that sequences hold, from 0 to 1.",
}


class Histogram:
    def __init__(self) -> None:
        self.counts, self.sum = [0] * (len(BOUNDS) + 1), 0.0

    def observe(self, seconds: float) -> None:
        self.counts[bisect_left(BOUNDS, seconds)] += 1
        self.sum += seconds

    def buckets(self) -> list[tuple[str, float]]:
        return list(zip([*map(str, BOUNDS), "+Inf"], accumulate(self.counts), strict=True))


class EngineMetrics:
    """The totals of one worker's place in a pool. They outlive a restart."""

    def __init__(self) -> None:
        self.counters = dict.fromkeys(COUNTERS, 0)
        self.histograms = {name: Histogram() for name in HISTOGRAMS}
        self.successes = {"stop": 0, "length": 0}

    def count(self, job: "Job", delta: Delta, now: float) -> None:
        counters, histograms, last_token_at = self.counters, self.histograms, job.last_token_at
        if delta.head:
            histograms["time_to_first_token_seconds"].observe(now - job.run.started)
            histograms["request_queue_time_seconds"].observe(delta.head.queued_seconds)
            if not last_token_at:
                counters["prompt_tokens"] += len(job.prompt)
        else:
            histograms["inter_token_latency_seconds"].observe(now - last_token_at[delta.choice])
        last_token_at[delta.choice] = now
        counters["generation_tokens"] += delta.token_id is not None
        if delta.finish_reason:
            histograms["e2e_request_latency_seconds"].observe(now - job.run.started)
            self.successes["length" if delta.finish_reason == "length" else "stop"] += 1

    def count_load(self, before: Load, load: Load) -> None:
        self.counters["prefix_cache_queries"] += load.prefix_queries - before.prefix_queries
        self.counters["prefix_cache_hits"] += load.prefix_hits - before.prefix_hits
        self.counters["num_preemptions"] += load.preemptions - before.preemptions


class Metrics:
    def __init__(self) -> None:
        prometheus_client.disable_created_metrics()
        self.pools: list[Pool] = []
        self.engines: defaultdict[tuple[str, str], EngineMetrics] = defaultdict(EngineMetrics)
        self.registry = CollectorRegistry()

        def counter(name: str, about: str, *labels: str) -> Counter:
            return Counter(name, about, labels, registry=self.registry)

        self.hand_overs = counter(
            "baton:hand_overs", "Attempts ended early.", "model_name", "cause", "mid_stream"
        )
        self.restarts = counter("baton:restarts", "Actors replaced.", "model_name", "role")
        self.rejections = counter("baton:rejections", "Requests answered with an error.", "code")
        self.registry.register(self)

    def for_pool(self, pool: "Pool") -> "ModelMetrics":
        self.pools.append(pool)
        return ModelMetrics(self, pool.name)

    def collect(self) -> Iterator[Metric]:
        yield from self._totals()
        yield from self._gauges()

    def _totals(self) -> Iterator[Metric]:
        for name, about in COUNTERS.items():
            counter = CounterMetricFamily(f"vllm:{name}", about, labels=LABELS)
            for labels, engine in self.engines.items():
                counter.add_metric(labels, engine.counters[name])
            yield counter
        for name, about in HISTOGRAMS.items():
            family = HistogramMetricFamily(f"vllm:{name}", about, labels=LABELS)
            for labels, engine in self.engines.items():
                histogram = engine.histograms[name]
                family.add_metric(labels, histogram.buckets(), histogram.sum)
            yield family
        successes = CounterMetricFamily(
            "vllm:request_success", "Choices finished.", labels=(*LABELS, "finished_reason")
        )
        for labels, engine in self.engines.items():
            for reason, count in engine.successes.items():
                successes.add_metric((*labels, reason), count)
        yield successes

    def _gauges(self) -> Iterator[Metric]:
        """Read off the pools, so they cannot drift."""
        gauges = [
            GaugeMetricFamily(f"vllm:{k}", about, labels=LABELS) for k, about in GAUGES.items()
        ]
        shape = (*LABELS, "block_size", "num_gpu_blocks", "enable_prefix_caching")
        config = GaugeMetricFamily("vllm:cache_config_info", "The KV cache's shape.", labels=shape)
        in_flight = GaugeMetricFamily(
            "baton:requests_in_flight", "Requests admitted and not ended.", labels=["model_name"]
        )
        for pool in self.pools:
            in_flight.add_metric([pool.name], len(pool.runs))
            for member in pool.members:
                if info := member.worker:
                    load, labels = member.load, [pool.name, _engine(member)]
                    values = (load.running, load.waiting, load.used_blocks / info.num_blocks)
                    for gauge, value in zip(gauges, values, strict=True):
                        gauge.add_metric(labels, value)
                    cache = (info.block_size, info.num_blocks, pool.settings.enable_prefix_caching)
                    config.add_metric([*labels, *map(str, cache)], 1)
        yield from (*gauges, config, in_flight)


class ModelMetrics:
    """One pool's view."""

    def __init__(self, metrics: Metrics, model: str) -> None:
        self._metrics, self._model = metrics, model

    def of(self, worker: Member) -> EngineMetrics:
        return self._metrics.engines[self._model, _engine(worker)]

    def count_hand_over(self, cause: str, mid_stream: bool) -> None:
        self._metrics.hand_overs.labels(self._model, cause, str(mid_stream).lower()).inc()

    def count_restart(self, member: Member) -> None:
        self._metrics.restarts.labels(self._model, member.role).inc()


def _engine(member: Member) -> str:
    return str(member.index) if member.role == "decode" else f"{member.role}-{member.index}"
