"""How much memory a worker may use, and how much context its KV cache then holds."""

from dataclasses import dataclass
from pathlib import Path

import psutil

from protocol.errors import StartupError
from protocol.settings import ModelSettings

HOST_RESERVE = 2**28  # for a step's activations and logits
MODEST_CACHE = 2**32  # the default on a CPU, unless the context asked for needs more
# For cgroup v2 and v1: the mount, the limit, the use, and the page cache that can be reclaimed.
CGROUP_FILES = {
    "": ("", "memory.max", "memory.current", ""),
    "memory": ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def gib(size: float) -> str:
    return f"{size / 2**30:.2f} GiB" if size >= 2**27 else f"{size / 2**20:.2f} MiB"


def host_available(root: Path = Path("/")) -> int:
    """Bytes that this process can still take, within the limit of every cgroup above it."""
    room = psutil.virtual_memory().available
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controller, path = line.split(":", 2)
        if controller not in CGROUP_FILES:
            continue
        mount, limit_file, used_file, prefix = CGROUP_FILES[controller]
        own = Path(path.lstrip("/"))
        for folder in (root / "sys/fs/cgroup" / mount / level for level in (own, *own.parents)):
            try:
                limit = int((folder / limit_file).read_text())
                used = int((folder / used_file).read_text())
                stat = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
            except (OSError, ValueError):  # not mounted here, or a limit of "max"
                continue
            files = sum(int(stat.get(f"{prefix}{age}_file", 0)) for age in ("active", "inactive"))
            room = min(room, limit - used + files)
    return room


def check_weights_fit(needed: float, available: int) -> None:
    if needed > available:
        raise StartupError(
            f"Too little memory: the weights need {gib(needed)} more, and {gib(max(available, 0))} "
            "is free. Free some, or use fewer workers, a smaller model, a 16-bit `dtype`, "
            "`quantization: int8` (CPU) or a larger `tensor_parallel_size` (GPU)."
        )


@dataclass(frozen=True)
class CachePlan:
    num_blocks: int
    max_model_len: int
    warnings: tuple[str, ...] = ()


def wanted_length(settings: ModelSettings, context: int) -> int:
    """The context length before the cache has its say."""
    asked = settings.max_model_len
    if asked is None or asked == -1:
        return context
    if not 0 < asked <= context:
        raise StartupError(f"max_model_len is {asked}, but the model holds 1 to {context} tokens.")
    return asked


def plan_cache(
    settings: ModelSettings, context: int, block_size: int, block_bytes: int, room: int
) -> CachePlan:
    """Size the cache so that one full context fits. `room` is what the weights left free."""
    length = wanted_length(settings, context)
    fixed_length = settings.max_model_len not in (None, -1)
    needed = -(-length // block_size) * block_bytes
    size = settings.kv_cache_memory_bytes
    if size is None and settings.device == "cuda":
        size = room
    elif size is None:
        share = room // settings.num_ranks
        size = min(share, max(min(share // 2, MODEST_CACHE), needed if fixed_length else 0))
    elif size > room:
        raise StartupError(
            f"Too little memory: kv_cache_memory_bytes is {gib(size)}, "
            f"and {gib(max(room, 0))} is free after the weights."
        )
    num_blocks = max(size, 0) // block_bytes
    tokens = num_blocks * block_size
    if tokens >= length:
        return CachePlan(num_blocks, length)
    by_share = settings.device == "cuda" and settings.kv_cache_memory_bytes is None
    knob = "gpu_memory_utilization" if by_share else "kv_cache_memory_bytes"
    shortfall = (
        f"a KV cache of {gib(max(size, 0))} holds {tokens} tokens, "
        f"and a context of {length} needs {gib(needed)}"
    )
    if fixed_length or not tokens:
        raise StartupError(
            f"Too little memory: {shortfall}. Lower max_model_len, raise {knob} or free memory."
        )
    warning = f"max_model_len is lowered to {tokens}: {shortfall}. Raise {knob} for more."
    return CachePlan(num_blocks, tokens, () if settings.max_model_len == -1 else (warning,))
