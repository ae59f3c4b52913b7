"""Which worker gets a prompt: the one that has most of it cached, unless it is too busy."""

from collections.abc import Sequence
from itertools import takewhile

from protocol.block_hash import extend_hashes
from router.pool.job import Job
from router.pool.member import Member

# Costs, in tokens that are queued ahead. A token computed twice also fills a second cache.
MISSED_TOKEN = 4
RUNNING_SEQUENCE = 16
# A worker this far above the least busy one is passed over whatever it has cached, so a popular
# prefix spreads.
BUSY_FACTOR, BUSY_MARGIN = 1.5, 4


def uncached_tokens(job: Job, member: Member) -> int:
    assert member.worker
    size = member.worker.block_size
    extend_hashes(job.hashes, job.prompt, size, job.run.params.cache_salt)
    return len(job.prompt) - size * len(list(takewhile(member.blocks.__contains__, job.hashes)))


def choose_worker(job: Job, members: Sequence[Member]) -> Member:
    """A resumed job stays with an equal fingerprint where it can: that keeps the bits."""
    like = [m for m in members if m.worker and m.worker.fingerprint == job.fingerprint] or members
    if len(like) == 1:
        return like[0]
    bound = BUSY_FACTOR * min(member.sequences for member in like) + BUSY_MARGIN

    def cost(member: Member) -> tuple[int, int]:
        queue = member.load.pending_tokens + RUNNING_SEQUENCE * member.sequences
        return MISSED_TOKEN * uncached_tokens(job, member) + queue, len(member.blocks)

    return min((member for member in like if member.sequences <= bound), key=cost)
