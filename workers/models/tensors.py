"""Where a model's tensors come from: safetensors files, or a seeded generator."""

import hashlib
import json
import mmap
import re
import zlib
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from protocol.checkpoint import WEIGHT_FILES, read_json
from protocol.errors import StartupError

FLOATS = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}


@dataclass(frozen=True)
class Entry:
    path: Path
    name: str  # as the file spells it
    dtype: str
    shape: tuple[int, ...]
    start: int
    size: int  # in bytes


def _entries(path: Path) -> list[Entry]:
    try:
        # The library checks that the header fits the file, but does not tell the offsets.
        with safe_open(path, "numpy"), path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(length))
    except (OSError, SafetensorError) as error:
        raise StartupError(f"Cannot read {path} ({error}). Download it again.") from error
    header.pop("__metadata__", None)
    return [
        Entry(path, name, about["dtype"], tuple(about["shape"]), 8 + length + start, end - start)
        for name, about in header.items()
        for start, end in [about["data_offsets"]]
    ]


def _sha256(path: Path) -> str:
    blob = path.resolve()
    if blob.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", blob.name):
        return blob.name  # the hub's cache names a file for this very digest
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class FileTensors:
    """A checkpoint. `rename` gives a stored name's usual spelling, or None for one to skip."""

    def __init__(
        self, folder: Path, rename: Callable[[str], str | None], progress: Callable[[float], None]
    ) -> None:
        shards = read_json(folder, "model.safetensors.index.json").get("weight_map", {}).values()
        found = (path for pattern in WEIGHT_FILES for path in folder.glob(pattern))
        self.paths = sorted({folder / shard for shard in shards} or found)
        if not self.paths:
            raise StartupError(
                f"{folder} has no {WEIGHT_FILES[0]}. Baton reads neither pickled weights nor GGUF."
            )
        self.entries: dict[str, Entry] = {}
        for entry in (entry for path in self.paths for entry in _entries(path)):
            name = rename(entry.name)
            if name and self.entries.setdefault(name, entry) is not entry:
                raise StartupError(f"The checkpoint holds `{name}` twice, once in {entry.path}.")
        self.unread = set(self.entries)
        self.progress = progress
        self.sizes: Counter[torch.dtype] = Counter()  # bytes of each type
        for entry in self.entries.values():
            self.sizes[FLOATS.get(entry.dtype, torch.uint8)] += entry.size
        self.dtype = max(FLOATS.values(), key=self.sizes.__getitem__)
        self.bytes_read = 0

    def __contains__(self, name: str) -> bool:
        return name in self.entries

    def read(self, name: str, *shape: int, packed: bool = False) -> Tensor:
        """A mapping of this tensor alone: a page is read when used, and leaves with the tensor."""
        entry = self.entries.get(name)
        if entry is None:
            raise StartupError(f"The checkpoint lacks the weight `{name}`.")
        types = {"U8": torch.uint8} if packed else FLOATS
        if entry.dtype not in types:
            raise StartupError(
                f"The weight `{entry.name}` is {entry.dtype}, and Baton reads {', '.join(types)}."
            )
        if entry.shape != shape:
            raise StartupError(
                f"The weight `{entry.name}` has the shape {list(entry.shape)}, "
                f"but config.json implies {list(shape)}."
            )
        if name in self.unread:
            self.unread.remove(name)
            self.bytes_read += entry.size
            self.progress(self.bytes_read / self.sizes.total())
        lead = entry.start % mmap.ALLOCATIONGRANULARITY
        with entry.path.open("rb") as file:
            pages = mmap.mmap(
                file.fileno(), lead + entry.size, access=mmap.ACCESS_COPY, offset=entry.start - lead
            )
        return torch.frombuffer(pages, dtype=types[entry.dtype], offset=lead).view(shape)

    def check_all_read(self) -> None:
        if names := sorted(self.entries[name].name for name in self.unread):
            more = f" and {len(names) - 4} more" if len(names) > 4 else ""
            raise StartupError(
                "The checkpoint has weights that its config.json gives no use for: "
                f"{', '.join(f'`{name}`' for name in names[:4])}{more}."
            )

    def identity(self) -> str:
        with ThreadPoolExecutor() as pool:
            return " ".join(pool.map(_sha256, self.paths))


class RandomTensors:
    """Any tensor asked for, as overlapping rows of one pool, so that big shapes cost nothing."""

    ROW_STEP = 7
    sizes: Counter[torch.dtype] = Counter()

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.pool = torch.randn(2**22, generator=torch.Generator().manual_seed(0))

    def __contains__(self, name: str) -> bool:
        return False

    def read(self, name: str, *shape: int, packed: bool = False) -> Tensor:
        seed = zlib.crc32(name.encode())
        rows, width = torch.Size(shape[:-1]).numel(), shape[-1]
        if packed:  # one expert, repeated
            low, high = (119, 123) if name.endswith("scales") else (0, 256)
            generator = torch.Generator().manual_seed(seed)
            one = torch.randint(low, high, shape[1:], dtype=torch.uint8, generator=generator)
            return one.expand(shape)
        length = rows * self.ROW_STEP + width
        values = self.pool[(seed + torch.arange(length)) % len(self.pool)]
        if len(shape) == 1:
            values = values / 10 + name.endswith(".weight")  # a norm's, around 1
        else:
            values = values / width**0.5
        return values.to(self.dtype).as_strided((rows, width), (self.ROW_STEP, 1)).view(shape)

    def check_all_read(self) -> None:
        pass

    def identity(self) -> str:
        return "random"
