"""Guesses at a sequence's next tokens, for speculative decoding.

A guess is kept only if it is the token that is then drawn, so nothing here can change an answer.
"""

from workers.engine.scheduler import Chunk, Scheduler
from workers.engine.sequence import Sequence

MATCH_LENGTHS = (8, 3)  # suffixes to look for, the most telling first
# By device: up to how many rows a step costs little more than reading the weights once, and the
# odds of being kept below which a draft does not pay even then. On a GPU it also ends the overlap.
CHEAP_ROWS = {"cpu": 8, "cuda": 64}
MIN_ODDS = {"cpu": 0.3, "cuda": 0.5}
MEMORY = 0.9  # the weight of the record so far, each time that a guess is judged
RECENT = 64  # nobody asks for guesses under load; afterwards only so many are judged


class Lookup:
    """Prompt lookup: what followed the last few tokens before may follow them again.

    Each guess is judged whether or not it was drafted. So a sequence in which nothing repeats
    stops drafting, and starts again when that changes, without paying for a row to find out.
    """

    def __init__(self, tokens: list[int]) -> None:
        self._tokens = tokens
        self._text = "".join(map(chr, tokens))  # a character a token, since `rfind` is fast
        self._source = self._search()  # where the guess at the next token stands
        self._right = self._judged = 0.0

    def guess(self, limit: int, min_odds: float) -> list[int]:
        unseen = self._tokens[len(self._text) :]
        if len(unseen) > RECENT:
            self._text += "".join(map(chr, unseen[:-RECENT]))
            self._source = self._search()
        for token in unseen[-RECENT:]:
            self._follow(token)
        if self._source is None:
            return []
        odds = (self._right + 0.5) / (self._judged + 1)
        count = sum(odds**length >= min_odds for length in range(1, limit + 1))
        # A source that runs into the end is a loop, and goes round.
        ahead = self._tokens[self._source : self._source + count]
        return [ahead[i % len(ahead)] for i in range(count)]

    def _follow(self, token: int) -> None:
        self._text += chr(token)
        if self._source is not None:
            right = self._tokens[self._source] == token
            self._right = self._right * MEMORY + right
            self._judged = self._judged * MEMORY + 1
            if right:
                self._source += 1
                return
        self._source = self._search()

    def _search(self) -> int | None:
        for length in MATCH_LENGTHS:
            if (start := self._text.rfind(self._text[-length:], 0, -1)) >= 0:
                return start + length
        return None


class Drafter:
    """Drafts take only rows that are nearly free. So they need better odds as the batch grows,
    and under load there are none."""

    def __init__(self, scheduler: Scheduler, spec_tokens: int, device_type: str) -> None:
        self._scheduler = scheduler
        self._spec_tokens = spec_tokens
        self._cheap_rows = CHEAP_ROWS[device_type] if spec_tokens else 0
        self._min_odds = MIN_ODDS[device_type]

    def has_guess(self) -> bool:
        """Whether it is worth waiting for the tokens in flight, so as to draft after them."""
        running = self._scheduler.running
        return 2 * len(running) <= self._cheap_rows and any(
            sequence.num_pending == 1 and self._propose(sequence, 1, len(running))
            for sequence in running
        )

    def fill(self, chunks: list[Chunk], max_tokens: int) -> None:
        """Give drafts to the chunks that draw a token."""
        rows = sum(chunk.end - chunk.start for chunk in chunks)
        if not chunks or 2 * rows > self._cheap_rows:
            return
        spare = min(max(self._cheap_rows, self._spec_tokens + 1), max_tokens) - rows
        for chunk in chunks:
            if chunk.end == len(chunk.sequence.tokens):
                draft = self._propose(chunk.sequence, spare // len(chunks), rows)
                if draft and self._scheduler.extend(chunk.sequence, chunk.end + len(draft)):
                    chunk.draft = tuple(draft)

    def _propose(self, sequence: Sequence, limit: int, rows: int) -> list[int]:
        """The tokens that its grammar forces, or else what lookup suggests."""
        limit = min(limit, self._spec_tokens, sequence.group.max_len - len(sequence.tokens) - 1)
        if limit <= 0 or sequence.choice.stateful:
            return []
        grammar = sequence.choice.grammar
        if grammar and (forced := grammar.forced()):
            # A tokenizer can have ids that the model lacks, and could not embed.
            return forced[:limit] if max(forced) < sequence.choice.rules.vocab_size else []
        sequence.lookup = sequence.lookup or Lookup(sequence.tokens)
        guess = sequence.lookup.guess(limit, self._min_odds + rows / self._cheap_rows)
        return grammar.valid_prefix(guess) if grammar and guess else guess
