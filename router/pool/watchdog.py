"""Reads heartbeats once a second to find hung actors and lost messages.

Time is counted in checks, so a stall of the router itself convicts no one.
"""

from protocol.messages import Abort
from router.pool.member import Member
from router.pool.relay import Relay

STUCK_FACTOR = 6  # a step may be long; silence has no such excuse
MISSES = 3  # checks in a row; a message can be on its way at one or two
HELD_FROM = {"decode": ("running",), "prefill": ("prefill",)}


def find_hang(member: Member, timeout: float) -> str | None:
    """Why the actor counts as hung, if it does."""
    progress = member.heartbeat.progress if member.heartbeat else None
    member.stuck_seconds = member.stuck_seconds + 1 if progress == member.progress else 0
    member.progress = progress
    member.silent_seconds += 1
    if member.silent_seconds > timeout + 1:
        return f"it sent no heartbeat for {timeout:g} s"
    if member.stuck_seconds > STUCK_FACTOR * timeout:
        return f"it finished no step in {STUCK_FACTOR * timeout:g} s"
    return None


def reconcile(member: Member, relay: Relay) -> None:
    """Abort what the actor holds and should not; hand over what it should hold and does not."""
    if member.heartbeat is None or member.stuck_seconds:
        return  # in mid-step it has not read its inbox
    held = set(member.heartbeat.attempts)
    for attempt in held - relay.attempts.keys():
        member.send(Abort(attempt))
    stages = HELD_FROM.get(member.role)
    member.missing = {
        job.attempt: member.missing.get(job.attempt, 0) + 1
        for job in member.jobs
        # An attempt that is still opening, though postprocess holds it, has lost its `Opened`.
        if (job.attempt not in held and (stages is None or job.stage in stages))
        or (stages is None and job.stage == "opening")
    }
    for attempt, misses in member.missing.items():
        if misses >= MISSES and attempt in relay.attempts:
            relay.hand_over(relay.attempts[attempt], "lost_message")
