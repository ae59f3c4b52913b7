"""The name of a KV block, on which the router and every worker agree."""

from array import array
from collections.abc import Sequence
from hashlib import blake2b


def extend_hashes(hashes: list[bytes], token_ids: Sequence[int], size: int, salt: str) -> None:
    """Append a hash for each further full block. Each covers the salt and all tokens before it."""
    for start in range(len(hashes) * size, len(token_ids) - size + 1, size):
        parent = hashes[-1] if hashes else blake2b(salt.encode(), person=b"salt").digest()[:16]
        block = array("I", token_ids[start : start + size]).tobytes()
        hashes.append(blake2b(parent + block, digest_size=16).digest())
