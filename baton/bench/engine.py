"""Runs workloads on the bare engine, with random weights, and holds it against the machine."""

import argparse
import random
import re
import time
from collections.abc import Callable
from itertools import count

import torch
from huggingface_hub.errors import HFValidationError
from rich.progress import Progress

from baton.bench.results import BenchError, Reply, Result, Run, summarize
from baton.bench.workloads import Workload
from protocol.checkpoint import locate, read_json
from protocol.messages import Attempt
from protocol.request import Params
from protocol.settings import ModelSettings
from workers.backends.cpu import CpuBackend
from workers.backends.interface import Backend
from workers.engine.engine import Engine
from workers.runner import Runner

_numbers = count()


def _best_rate(probe: Callable[[], int]) -> float:
    rates = []
    for _ in range(7):
        start = time.perf_counter()
        rates.append(probe() / (time.perf_counter() - start))
    return max(rates)


def measure_limits(backend: Backend) -> tuple[float, float]:
    """The bytes read and the floating-point operations done in a second, at best."""
    if isinstance(backend, CpuBackend):
        read, multiply = backend.limit_probes()
        return _best_rate(read), _best_rate(multiply)
    size = 8192 if backend.device.type == "cuda" else 1024
    memory = torch.ones(size, 2**16, dtype=backend.dtype, device=backend.device)
    square = torch.randn(size, size, dtype=backend.dtype, device=backend.device)

    def wait(result: torch.Tensor, amount: int) -> int:
        result.flatten()[0].item()
        return amount

    return (
        _best_rate(lambda: wait(memory.sum(), memory.nbytes)),
        _best_rate(lambda: wait(square @ square, 2 * size**3)),
    )


class Bench:
    def __init__(self, settings: ModelSettings, config: dict) -> None:
        runner = Runner.random(settings, config)
        backend = runner.backend
        self.engine = Engine(runner, settings)
        self.bandwidth, self.peak = measure_limits(backend)
        counts = runner.model.parameter_counts
        self.dense = not any("experts" in name for name in counts)  # else a token uses only some
        self.body = sum(size for name, size in counts.items() if re.search(r"\.\d+\.", name))
        self.head = runner.logits_width * runner.model.width
        self.weight_bytes = (
            backend.bytes_per_weight()
            if isinstance(backend, CpuBackend)
            else backend.dtype.itemsize
        )

    def run(self, work: Workload, seed: int, repeat: int) -> Run:
        """Shares count the matmuls' weights and operations alone, over what tokens/s is over."""
        engine, ids = self.engine, range(self.engine.runner.logits_width)
        shared = random.Random(f"{seed} {work.about}").choices(ids, k=work.shared_words)
        fresh = random.Random(f"{seed} {work.about} {repeat}")
        params = Params(max_tokens=work.max_tokens, temperature=work.temperature, ignore_eos=True)
        replies: dict[int, Reply] = {}
        read = operations = 0.0
        streaming, computed = False, engine.load().computed_tokens
        while len(replies) < work.count or not engine.idle:
            while len(replies) < work.count and len(engine.groups) < work.clients:
                prompt, number = shared + fresh.choices(ids, k=work.prompt_words), next(_numbers)
                replies[number] = Reply(prompt_tokens=len(prompt))
                engine.add(Attempt(number=number, prompt=prompt, params=params, choices={0: []}))
            tokens, now = engine.step(), time.perf_counter()
            before, computed = computed, engine.scheduler.totals.computed_tokens
            if streaming or work.counts != "decode":
                read += (self.body + self.head * bool(tokens)) * self.weight_bytes
                operations += 2 * (self.body * (computed - before) + self.head * len(tokens))
            for token in tokens:
                if token.error:
                    raise BenchError(token.error)
                reply, streaming = replies[token.attempt], True
                reply.first, reply.end, reply.tokens = reply.first or now, now, reply.tokens + 1
                reply.chunks.append(now)
        done = list(replies.values())
        seconds = now - min(r.first if work.counts == "decode" else r.start for r in done)
        shares = {
            "bandwidth_percent": 100 * read / seconds / self.bandwidth,
            "peak_percent": 100 * operations / seconds / self.peak,
        }
        return Run(done, shares if self.dense else {})


def measure(
    options: argparse.Namespace, workloads: dict[str, Workload], progress: Progress
) -> list[Result]:
    for name, work in workloads.items():
        if work.chat or work.constrained or work.rate or work.turns > 1 or work.intruder_words:
            raise BenchError(f"`{name}` needs a server: --engine has no text and no arrivals.")
    try:
        config = read_json(locate(options.engine), "config.json")
    except (OSError, HFValidationError) as error:
        raise BenchError(f"No folder or hub model {options.engine!r}: {error}") from error
    settings = ModelSettings(
        model=options.engine,
        device="cuda" if torch.cuda.is_available() and not options.quantization else "cpu",
        quantization=options.quantization,
        threads_per_worker=options.threads,
        max_model_len=max(
            w.shared_words + w.prompt_words + w.max_tokens for w in workloads.values()
        ),
        spec_tokens=0,  # random weights repeat themselves, which would flatter speculation
    )
    bench = Bench(settings, config)
    backend = bench.engine.runner.backend
    limits = f"{bench.bandwidth / 1e9:,.1f} GB/s read, {bench.peak / 1e9:,.0f} GFLOP/s"
    progress.console.print(f"{backend.name} ({backend.build}): the machine gives {limits}")
    bench.run(Workload(about="warm-up", prompt_words=1, max_tokens=2), options.seed, 0)
    results = []
    for name, work in workloads.items():
        repeats = progress.track(range(options.repeats), description=name)
        runs = [bench.run(work, options.seed, repeat) for repeat in repeats]
        results.append(summarize(name, work, "engine", runs))
    return results
