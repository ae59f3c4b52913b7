"""Guesses at a sequence's next tokens, for speculative decoding.

A guess is kept only if it is the token that is then drawn, so nothing here can change an answer.
"""

from workers.engine.sequence import Sequence

MATCH_LENGTHS = (8, 3)  # suffixes to look for, the most telling first
MIN_ODDS = 0.4  # of a draft token being kept; below this its row costs more than it saves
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

    def guess(self, limit: int) -> list[int]:
        unseen = self._tokens[len(self._text) :]
        if len(unseen) > RECENT:
            self._text += "".join(map(chr, unseen[:-RECENT]))
            self._source = self._search()
        for token in unseen[-RECENT:]:
            self._follow(token)
        if self._source is None:
            return []
        odds = (self._right + 0.5) / (self._judged + 1)
        count = sum(odds**length >= MIN_ODDS for length in range(1, limit + 1))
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


def propose(sequence: Sequence, limit: int) -> list[int]:
    """Up to `limit` tokens: those that its grammar forces, or else what lookup suggests."""
    limit = min(limit, sequence.group.max_len - len(sequence.tokens) - 1)
    if limit <= 0 or sequence.choice.stateful:
        return []
    grammar = sequence.choice.grammar
    if grammar and (forced := grammar.forced()):
        return forced[:limit]
    sequence.lookup = sequence.lookup or Lookup(sequence.tokens)
    guess = sequence.lookup.guess(limit)
    return grammar.valid_prefix(guess) if grammar and guess else guess
