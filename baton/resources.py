"""What each worker asks of Ray: its device and its threads."""

import asyncio
import time
from collections.abc import Sequence

import psutil
import ray
from msgspec import structs
from ray._private.utils import get_num_cpus

from protocol.errors import StartupError
from protocol.settings import ModelSettings

GPU_WORKER_THREADS = 4


def count_ranks(model: ModelSettings) -> int:
    return (model.num_workers + model.num_prefill_workers) * model.tensor_parallel_size


def local_cores() -> int:
    """The cores that this process may use, by its affinity mask and its cgroup's quota."""
    process = psutil.Process()
    allowed = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else None
    return max(1, min(filter(None, (allowed, psutil.cpu_count(logical=False), get_num_cpus()))))


def _divide(models: Sequence[ModelSettings], joined: bool) -> list[ModelSettings]:
    """Resolve `device: auto`, and divide the cores among all ranks of all models."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    has_gpu = any(node.get("GPU") for node in nodes)
    cores = [int(node.get("CPU", 0)) for node in nodes] if joined else [local_cores()]
    ranks = sum(map(count_ranks, models))
    # The most threads at which every rank still finds a node.
    fitting = (n for n in range(max(cores), 0, -1) if sum(count // n for count in cores) >= ranks)
    share = next(fitting, 1)
    assigned = []
    for model in models:
        device = model.device
        if device == "auto":
            on_gpu = has_gpu and model.backend != "cpu" and not model.quantization
            device = "cuda" if on_gpu else "cpu"
        threads = min(share, GPU_WORKER_THREADS) if device == "cuda" else share
        threads = model.threads_per_worker or threads
        assigned.append(structs.replace(model, device=device, threads_per_worker=threads))
    return assigned


def bundle(model: ModelSettings, joined: bool) -> dict[str, float]:
    """One rank's resources. A private Ray has no other tenant, so its cores are not counted."""
    wanted = {"CPU": model.threads_per_worker if joined else 0, "GPU": model.device == "cuda"}
    return {name: float(amount) for name, amount in wanted.items() if amount}


def _shortage(models: Sequence[ModelSettings], joined: bool, available: dict[str, float]) -> str:
    """Needed against available, or nothing when there is enough."""
    needed = {
        name: sum(count_ranks(model) * bundle(model, joined).get(name, 0) for model in models)
        for name in ("CPU", "GPU")
    }
    return "; ".join(
        f"{amount:g} {name} needed, {available.get(name, 0):g} available"
        for name, amount in needed.items()
        if amount > available.get(name, 0)
    )


async def assign(
    models: Sequence[ModelSettings], joined: bool, seconds: float
) -> list[ModelSettings]:
    """The settings with device and threads, once Ray has room. Only a cluster is waited for."""
    deadline = time.monotonic() + seconds * joined
    while lack := _shortage(assigned := _divide(models, joined), joined, ray.available_resources()):
        if time.monotonic() >= deadline:
            raise StartupError(f"Ray has too few resources: {lack}.")
        await asyncio.sleep(1)
    return assigned
