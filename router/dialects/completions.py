"""`/v1/completions`."""

from collections.abc import Sequence
from typing import Annotated

from msgspec import Meta

from protocol.messages import Delta, Logprob
from router.contract import fields
from router.contract.field import Field, refused
from router.contract.tokens import logprob_count, read_prompt
from router.dialects.chunks import ChunkDialect
from router.dialects.route import Json

Prompt = str | Annotated[list[int | str | list[int]], Meta(min_length=1)]


class Completions(ChunkDialect):
    path = "/v1/completions"
    summary = "Continue one prompt or several, given as text or as token ids."
    example = {"prompt": "Once upon a time", "max_tokens": 8}
    defaults = {"max_tokens": 16}
    fields = (
        fields.MODEL,
        Field(
            "prompt", Prompt, "Text, token ids, or a list of either.", read_prompt, required=True
        ),
        fields.MAX_TOKENS,
        Field("echo", bool, "Put the prompt before the answer, in the text and the logprobs."),
        Field(
            "logprobs",
            fields.CountOrAll,
            "Report logprobs, with so many alternatives, up to `max_logprobs`. -1 is all.",
            logprob_count("logprobs"),
        ),
        *fields.CHOICES,
        refused("suffix", "Filling in the middle is not served: write it into the prompt.", ""),
    )
    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._echoed_length: dict[int, int] = {}  # by choice

    def content(self, index: int, deltas: Sequence[Delta]) -> Json:
        choice: Json = {"index": index, "text": "".join([d.text for d in deltas]), "logprobs": None}
        echoed: list[Logprob] = []
        if head := deltas[0].head:
            choice["text"] = head.text + choice["text"]
            choice |= self.about_prompt(index, head)
            self._echoed_length[index] = len(head.text)
            echoed = head.logprobs or [] if self.params.echo else []
        if self.params.logprobs is not None:
            shift = self._echoed_length[index]
            new = [delta.logprob for delta in deltas if delta.logprob]
            entries = echoed + new
            choice["logprobs"] = {
                "tokens": [self.spell(entry.token) for entry in entries],
                "token_logprobs": [e.token.logprob if e.rank else None for e in entries],
                "top_logprobs": [self._alternatives(e) if e.rank else None for e in entries],
                "text_offset": [e.offset for e in echoed] + [e.offset + shift for e in new],
            }
        return choice

    def _alternatives(self, entry: Logprob) -> dict[str, float]:
        alternatives: dict[str, float] = {}
        for token in (*entry.top[: self.params.logprobs], entry.token):
            alternatives.setdefault(self.spell(token), token.logprob)
        return alternatives
