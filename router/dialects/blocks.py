"""What Responses and Messages share: an answer as a series of blocks, one open at a time."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from protocol.messages import Delta, Logprob
from router.dialects.dialect import Dialect, event
from router.dialects.route import Json

Kind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    kind: Kind
    index: int
    name: str  # of a call's tool
    pieces: list[str] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockDialect(Dialect):
    """The hooks give events, each with its `type`. Unstreamed, the same blocks are built unseen."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.blocks: list[Block] = []
        self.finish_reason: str | None = None
        self.stop_reason: str | int | None = None
        self._held_logprobs: list[Logprob] = []  # of tokens whose text is yet to come

    @abstractmethod
    def opened(self, block: Block) -> Iterable[Json]: ...

    @abstractmethod
    def grown(self, block: Block, piece: str, logprobs: list[Logprob]) -> Iterable[Json]: ...

    @abstractmethod
    def closed(self, block: Block) -> Iterable[Json]: ...

    @abstractmethod
    def answer(self) -> Json:
        """The answer so far."""

    def write(self, events: Iterable[Json]) -> bytes:
        return b"".join(event(content, content["type"]) for content in events)

    def events(self, index: int, delta: Delta) -> bytes:
        return self.write(self._add(delta))

    def whole(self, choices: list[list[Delta]]) -> Json:
        for delta in choices[0]:
            list(self._add(delta))
        return self.answer()

    def _add(self, delta: Delta) -> Iterator[Json]:
        if delta.logprob and not delta.is_reasoning:
            self._held_logprobs.append(delta.logprob)
        for kind, name, piece in self._pieces(delta):
            if name or not self.blocks or self.blocks[-1].kind != kind:
                yield from self._close()
                self.blocks.append(Block(kind, len(self.blocks), name or ""))
                yield from self.opened(self.blocks[-1])
            block, logprobs, self._held_logprobs = self.blocks[-1], self._held_logprobs, []
            if piece:
                block.pieces.append(piece)
                block.logprobs += logprobs
                yield from self.grown(block, piece, logprobs)
        if delta.finish_reason:
            self.finish_reason, self.stop_reason = delta.finish_reason, delta.stop_reason
            yield from self._close()

    def _close(self) -> Iterable[Json]:
        return self.closed(self.blocks[-1]) if self.blocks else ()

    def _pieces(self, delta: Delta) -> Iterator[tuple[Kind, str | None, str]]:
        """One token can end a call and begin text, so the open call's rest goes first."""
        calls = delta.calls or ()
        yield from (("call", None, call.arguments) for call in calls if call.name is None)
        if delta.reasoning and self.options.include_reasoning:
            yield "reasoning", None, delta.reasoning
        if delta.text:
            yield "text", None, delta.text
        yield from (("call", call.name, call.arguments) for call in calls if call.name is not None)
