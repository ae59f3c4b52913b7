"""An attempt as the engine holds it: a group, with one sequence for each unfinished choice."""

from __future__ import annotations

import time
from array import array
from typing import TYPE_CHECKING

from protocol.messages import Attempt, PromptReport, Scores

if TYPE_CHECKING:
    from workers.engine.drafts import Lookup
    from workers.sampling.choice import Choice


class Group:
    """What the choices of an attempt share. A `prefill_only` group computes and draws nothing."""

    def __init__(self, attempt: Attempt, max_model_len: int, prefill_only: bool = False) -> None:
        params = attempt.params
        self.attempt = attempt
        self.prefill_only = prefill_only
        self.arrived = time.monotonic()
        self.salt = params.cache_salt
        self.report: PromptReport | None = None  # from the first time that a choice is admitted
        # A choice that has a token has had the prompt's logprobs too.
        scored = params.prompt_logprobs is not None and not all(attempt.choices.values())
        self.scores: list[Scores] | None = [] if scored and not prefill_only else None
        room = max_model_len if params.max_tokens is None else params.max_tokens
        self.max_len = min(len(attempt.prompt) + (0 if prefill_only else room), max_model_len)
        choices = {0: []} if prefill_only else attempt.choices
        self.sequences = {index: Sequence(self, index, output) for index, output in choices.items()}

    @property
    def num_scored(self) -> int | None:
        """How many of the prompt's positions have been scored, while some are still to be."""
        if self.scores is None or len(self.scores) == len(self.attempt.prompt) - 1:
            return None
        return len(self.scores)


class Sequence:
    """It has known tokens and computed ones, whose KV is in its blocks. Steps close the gap."""

    choice: Choice  # how its next token is drawn

    def __init__(self, group: Group, index: int, output: list[int]) -> None:
        self.group = group
        self.index = index
        self.tokens = group.attempt.prompt + output
        self.num_known = len(self.tokens)  # one more while a token is drawn but not yet read
        self.num_computed = 0
        self.blocks = array("i")
        self.hashes: list[bytes] = []
        self.num_published = 0  # leading blocks that the prefix cache has been offered
        self.order = (0, 0)  # (priority, arrival): the lowest runs first and is preempted last
        self.lookup: Lookup | None = None
        self.finished = False

    @property
    def num_pending(self) -> int:
        return self.num_known - self.num_computed

    @property
    def num_output(self) -> int:
        return len(self.tokens) - len(self.group.attempt.prompt)
