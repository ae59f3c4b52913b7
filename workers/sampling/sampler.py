"""Draws a token from each row of logits.

The order is: raw logprobs; masks; `logit_bias`; plug-ins; penalties; temperature; argmax-invariant
plug-ins; `min_p`, `top_k`, `top_p`; the draw. A row skips each stage that it does not use.

Sums are the backend's. All else here is exact or rounds once per element, so that a row's bits
never depend on the rows around it.
"""

import math
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from protocol.messages import Attempt, Scores, Vocabulary
from protocol.settings import ModelSettings
from workers.backends.interface import Backend
from workers.sampling.choice import Choice, Rules, uniform
from workers.sampling.grammar import Grammar, GrammarCompiler
from workers.sampling.penalties import penalize
from workers.sampling.plugins import Plugins
from workers.sampling.scores import measure, to_scores
from workers.sampling.transfer import Download, upload

NOT_FINITE = "The logits hold NaN or infinity."


class Draws:
    """Tokens that are drawn, or queued to be. Reading them is the step's one wait for a GPU."""

    def __init__(self, choices: list[Choice], tokens: Tensor, *others: Tensor) -> None:
        self.tokens = tokens
        self._choices = choices
        self._download = Download([tokens, *others], tokens.device)

    def read(self) -> list[tuple[int, Scores | None, str | None]]:
        """Each row's token, logprobs and error."""
        tokens, peaks, *measured = self._download.wait()
        counts = [c.params.logprobs for c in self._choices if c.params.logprobs is not None]
        scores = iter(to_scores(measured, counts) if counts else ())
        rows = []
        for choice, token, peak in zip(self._choices, tokens.tolist(), peaks.tolist(), strict=True):
            error = choice.error
            if not (error or math.isfinite(peak)):
                error = choice.no_token_left() if peak < 0 else NOT_FINITE
            rows.append((token, None if choice.params.logprobs is None else next(scores), error))
        return rows


class Sampler:
    def __init__(
        self,
        backend: Backend,
        settings: ModelSettings,
        logits_width: int,
        end_ids: Iterable[int],
        vocabulary: Vocabulary | None,
    ) -> None:
        self.backend = backend
        self.vocab_size = min(vocabulary.size, logits_width) if vocabulary else logits_width
        self.end_ids = frozenset(end_ids).union(vocabulary.end_token_ids if vocabulary else ())
        self.compiler = GrammarCompiler(vocabulary, self.end_ids)
        self._plugins = Plugins(settings, backend.device)
        self._raw = settings.logprobs_mode == "raw_logprobs"
        # For each byte of a mask, what its eight tokens' logits gain: 0 or -inf.
        bits = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
        self._mask_bytes = self._upload(np.where(bits, 0, -np.inf), np.float32)

    def open(self, attempt: Attempt, grammars: dict[int, Grammar]) -> dict[int, Choice]:
        rules = Rules(attempt, self.vocab_size, self.end_ids)
        choices = {index: Choice(rules, index, grammars.get(index)) for index in attempt.choices}
        for choice in choices.values():
            self._plugins.open(choice)
        return choices

    def score(self, logits: Tensor, tokens: list[int], count: int) -> list[Scores]:
        """The raw logprobs of given tokens."""
        logprobs = self.backend.log_softmax(logits)
        # Only a prompt can hold an id that the model has and the tokenizer does not.
        ids = self._upload(tokens, np.int64)
        if max(tokens) < self.vocab_size:
            logprobs = self._narrow(logprobs)
        measured = Download(measure(self.backend, logprobs, ids, count), logits.device).wait()
        return to_scores(measured, [count] * len(tokens))

    def sample(self, logits: Tensor, choices: list[Choice], positions: list[int]) -> Draws:
        """Greedy choices come first. `logits` is overwritten."""
        if not choices:
            return Draws([], *torch.empty(2, 0, device=self.backend.device))
        counts = {i: n for i, c in enumerate(choices) if (n := c.params.logprobs) is not None}
        if counts:
            scored = self._upload(list(counts), np.int64)
        if counts and self._raw:
            logprobs = self._narrow(self.backend.log_softmax(logits.index_select(0, scored)))

        logits = self._narrow(logits)
        self._mask(logits, choices, positions)
        self._bias(logits, choices)
        plugged = {i: choice for i, choice in enumerate(choices) if choice.plugins}
        self._plugins.apply(logits, plugged, argmax_invariant=False)
        if penalties := {i: c.penalties for i, c in enumerate(choices) if c.penalties}:
            penalize(logits, penalties)

        first = sum(choice.greedy for choice in choices)
        random, params = logits[first:], [choice.params for choice in choices[first:]]
        if any(p.temperature != 1 for p in params):
            random /= self._upload([[p.temperature] for p in params], np.float32)
        self._plugins.apply(logits, plugged, argmax_invariant=True)
        peaks = logits.amax(1)  # not finite where a row cannot be drawn from
        if any(p.min_p or p.top_k > 0 or p.top_p < 1 for p in params):
            top_k = [p.top_k if 0 < p.top_k < self.vocab_size else 0 for p in params]
            self.backend.truncate(
                random,
                self._upload([p.min_p for p in params], np.float32),
                self._upload(top_k, np.int32),
                self._upload([p.top_p for p in params], np.float32),
            )

        parts = [self.backend.top(logits[:first], 1)[:, 0]] if first else []
        if params:
            rows = zip(choices[first:], positions[first:], strict=True)
            uniforms = [uniform(c.params.seed, c.index, position) for c, position in rows]
            parts.append(self.backend.draw(random, self._upload(uniforms, np.float32)))
        tokens = parts[0] if len(parts) == 1 else torch.cat(parts)
        if not counts:
            return Draws(choices, tokens, peaks)
        if not self._raw:
            logprobs = self.backend.log_softmax(logits.index_select(0, scored))
        measured = measure(self.backend, logprobs, tokens[scored], max(counts.values()))
        return Draws(choices, tokens, peaks, *measured)

    def _upload(self, values: object, dtype: type[np.generic]) -> Tensor:
        return upload(values, dtype, self.backend.device)

    def _narrow(self, values: Tensor) -> Tensor:
        """Without the padding that many checkpoints have after their last token."""
        padded = values.shape[1] > self.vocab_size
        return values[:, : self.vocab_size].contiguous() if padded else values

    def _mask(self, logits: Tensor, choices: list[Choice], positions: list[int]) -> None:
        masks = {
            i: allowed.to_bytes(-(-self.vocab_size // 8), "little")
            for i, choice in enumerate(choices)
            if choice.masked and (allowed := choice.allowed(positions[i])) != choice.rules.every
        }
        if masks:
            packed = self._upload(bytearray().join(masks.values()), np.uint8)
            gains = self._mask_bytes.index_select(0, packed.int()).view(len(masks), -1)
            logits.index_add_(0, self._upload(list(masks), np.int64), gains[:, : self.vocab_size])

    def _bias(self, logits: Tensor, choices: list[Choice]) -> None:
        if rows := {
            i: choice.rules for i, choice in enumerate(choices) if choice.params.logit_bias
        }:
            ids = np.concatenate([i * self.vocab_size + each.bias_ids for i, each in rows.items()])
            values = np.concatenate([each.bias for each in rows.values()])
            logits.view(-1)[self._upload(ids, np.int64)] += self._upload(values, np.float32)
