"""Who holds which KV block, and the prefix cache: full blocks, found by their chained hashes."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence

BlockListener = Callable[[tuple[bytes, bool]], None]  # a hash came (True) or left the cache


class BlockPool:
    """A block is held by sequences, or else idle (it has a hash), or else blank."""

    def __init__(self, num_blocks: int, listener: BlockListener | None = None) -> None:
        self.num_blocks = num_blocks
        self.holders = [0] * num_blocks
        # A stack, so that pages that were used are used again before new ones are touched.
        self._blank = list(reversed(range(num_blocks)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # the next to be evicted comes first
        self._blocks: dict[bytes, int] = {}
        self._hashes: dict[int, bytes] = {}
        self._listener = listener or (lambda event: None)

    @property
    def num_free(self) -> int:
        return len(self._blank) + len(self._idle)

    def find(self, hashes: Iterable[bytes]) -> list[int]:
        """The cached blocks, up to the first that is missing."""
        found = []
        for block_hash in hashes:
            if block_hash not in self._blocks:
                break
            found.append(self._blocks[block_hash])
        return found

    def take(self, count: int, found: Sequence[int] = (), spare: int = 0) -> list[int] | None:
        """Hold `found` and `count` new blocks, unless that leaves fewer than `spare` free."""
        if count + spare + sum(block in self._idle for block in found) > self.num_free:
            return None
        for block in found:
            self._idle.pop(block, None)
        blocks = [*found, *(self._vacate() for _ in range(count))]
        for block in blocks:
            self.holders[block] += 1
        return blocks

    def publish(self, block: int, block_hash: bytes) -> None:
        """Put a held, full block into the cache. Of two with one hash, the first stays."""
        if block_hash not in self._blocks:
            self._blocks[block_hash], self._hashes[block] = block, block_hash
            self._listener((block_hash, True))

    def release(self, blocks: Sequence[int], keep_cached: bool = True) -> None:
        # Last first: a block is of no use once one before it has been evicted.
        for block in reversed(blocks):
            self.holders[block] -= 1
            if self.holders[block]:
                continue
            if keep_cached and block in self._hashes:
                self._idle[block] = None
            else:
                self._blank.append(self._forget(block))

    def _vacate(self) -> int:
        return self._blank.pop() if self._blank else self._forget(self._idle.popitem(last=False)[0])

    def _forget(self, block: int) -> int:
        if block_hash := self._hashes.pop(block, None):
            del self._blocks[block_hash]
            self._listener((block_hash, False))
        return block
