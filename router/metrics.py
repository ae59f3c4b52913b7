"""Prometheus metrics: vLLM's names, so that its dashboards work, and Baton's own."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import prometheus_client
from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import GaugeMetricFamily

from protocol.messages import Delta, Load
from router.pool.job import Job
from router.pool.member import Member

if TYPE_CHECKING:
    from router.pool.pool import Pool

LABELS = ("model_name", "engine")
SECONDS = (0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 0.75, 1, 2.5, 5, 10, 20, 40, 80)
LONG_SECONDS = (*SECONDS, 160, 640, 2560)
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


def _engine(member: Member) -> str:
    return str(member.index) if member.role == "decode" else f"{member.role}-{member.index}"


class Metrics:
    def __init__(self) -> None:
        prometheus_client.disable_created_metrics()
        self.pools: list[Pool] = []
        self.registry = registry = CollectorRegistry()
        self.per_engine: dict[str, Counter | Histogram] = {
            name: Counter(f"vllm:{name}", about, LABELS, registry=registry)
            for name, about in COUNTERS.items()
        }
        for name, about in HISTOGRAMS.items():
            self.per_engine[name] = Histogram(
                f"vllm:{name}", about, LABELS, buckets=LONG_SECONDS, registry=registry
            )

        def counter(name: str, about: str, *labels: str) -> Counter:
            return Counter(name, about, labels, registry=registry)

        self.successes = counter(
            "vllm:request_success", "Choices finished.", *LABELS, "finished_reason"
        )
        self.hand_overs = counter(
            "baton:hand_overs", "Attempts ended early.", "model_name", "cause", "mid_stream"
        )
        self.restarts = counter("baton:restarts", "Actors replaced.", "model_name", "role")
        self.rejections = counter("baton:rejections", "Requests answered with an error.", "code")
        registry.register(self)

    def for_pool(self, pool: "Pool") -> "ModelMetrics":
        self.pools.append(pool)
        return ModelMetrics(self, pool.name)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        """Gauges are read off the pools when scraped, so they cannot drift."""
        gauges = [
            GaugeMetricFamily(f"vllm:{k}", about, labels=LABELS) for k, about in GAUGES.items()
        ]
        shape = (*LABELS, "block_size", "num_gpu_blocks", "enable_prefix_caching")
        config = GaugeMetricFamily("vllm:cache_config_info", "The KV cache's shape.", labels=shape)
        in_flight = GaugeMetricFamily(
            "baton:requests_in_flight", "Requests admitted and not ended.", labels=["model_name"]
        )
        for pool in self.pools:
            name = pool.name
            in_flight.add_metric([name], len(pool.runs))
            for member in pool.members:
                if info := member.worker:
                    load, labels = member.load, [name, _engine(member)]
                    values = (load.running, load.waiting, load.used_blocks / info.num_blocks)
                    for gauge, value in zip(gauges, values, strict=True):
                        gauge.add_metric(labels, value)
                    cache = (info.block_size, info.num_blocks, pool.settings.enable_prefix_caching)
                    config.add_metric([*labels, *map(str, cache)], 1)
        yield from (*gauges, config, in_flight)


class ModelMetrics:
    """One pool's view. Each engine's series are looked up once: this runs for every token."""

    def __init__(self, metrics: Metrics, model: str) -> None:
        self._metrics, self._model = metrics, model
        self._series: dict[str, dict[str, Counter | Histogram]] = {}

    def _of(self, member: Member) -> dict:
        engine = _engine(member)
        if engine not in self._series:
            families = self._metrics.per_engine.items()
            self._series[engine] = {k: family.labels(self._model, engine) for k, family in families}
            for reason in ("stop", "length"):
                self._metrics.successes.labels(self._model, engine, reason)
        return self._series[engine]

    def count(self, job: Job, delta: Delta, now: float) -> None:
        worker = job.members["decode"]
        series = self._of(worker)
        if delta.head:
            series["time_to_first_token_seconds"].observe(now - job.run.started)
            series["request_queue_time_seconds"].observe(delta.head.queued_seconds)
            if not job.last_token_at:
                series["prompt_tokens"].inc(len(job.prompt))
        else:
            series["inter_token_latency_seconds"].observe(now - job.last_token_at[delta.choice])
        job.last_token_at[delta.choice] = now
        if delta.token_id is not None:
            series["generation_tokens"].inc()
        if delta.finish_reason:
            series["e2e_request_latency_seconds"].observe(now - job.run.started)
            reason = "length" if delta.finish_reason == "length" else "stop"
            self._metrics.successes.labels(self._model, _engine(worker), reason).inc()

    def count_load(self, member: Member, load: Load | None) -> None:
        if load:
            series, before = self._of(member), member.load
            series["prefix_cache_queries"].inc(load.prefix_queries - before.prefix_queries)
            series["prefix_cache_hits"].inc(load.prefix_hits - before.prefix_hits)
            series["num_preemptions"].inc(load.preemptions - before.preemptions)

    def count_hand_over(self, cause: str, mid_stream: bool) -> None:
        self._metrics.hand_overs.labels(self._model, cause, str(mid_stream).lower()).inc()

    def count_restart(self, member: Member) -> None:
        self._metrics.restarts.labels(self._model, member.role).inc()
