"""Sizes steps by how long the last ones took, so that a long prompt freezes nothing."""

STREAMING_SECONDS = 0.4  # while others stream, this is the gap between their tokens
ALONE_SECONDS = 1.5  # otherwise only aborts and new arrivals wait for the step
MIN_CHUNK = 16  # with fewer rows, reading the weights is most of a step anyway
ATTENTION_PARITY = 4096  # about the position at which attention costs as much as the matmuls
SLOW_FLOPS = 5e10  # assumed until a step has been measured


def token_work(position: int) -> float:
    """What a token costs, in tokens at the start of a context."""
    return 1 + position / ATTENTION_PARITY


class Pace:
    def __init__(self, num_parameters: int) -> None:
        self._work_per_second = SLOW_FLOPS / (2 * num_parameters)

    def budget(self, streaming: bool) -> float:
        return self._work_per_second * (STREAMING_SECONDS if streaming else ALONE_SECONDS)

    def record(self, work: float, seconds: float) -> None:
        # A short step is mostly fixed cost: it can show that we are faster, but not slower.
        if work > self._work_per_second * seconds or seconds > STREAMING_SECONDS / 2:
            self._work_per_second = work / seconds
