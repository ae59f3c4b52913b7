"""The postprocess loop: streams on one thread, and all slow work on others."""

import logging
import sys
from concurrent.futures import ThreadPoolExecutor

from postprocess.model_text import ModelText
from postprocess.prepare import NEEDS_TOKENIZER, needs_grammar, prepare
from postprocess.stream import Gap, Stream
from protocol.channel import HEARTBEAT_SECONDS, Inbox, Outbox, Pulse
from protocol.errors import Problem
from protocol.messages import (
    Abort,
    Attempt,
    Delta,
    Deltas,
    Detokenize,
    Detokenized,
    Heartbeat,
    Launch,
    Open,
    Opened,
    Prepare,
    Prepared,
    Sampled,
    Step,
    TextInfo,
    ToPostprocess,
    Vocabulary,
)
from protocol.plugins import load_logits_processors

log = logging.getLogger(__name__)

CALL_THREADS = 8  # so that a few slow calls leave room for the quick ones
# The loop gives up the GIL at each message, and waits this long for it while a template renders.
SWITCH_SECONDS = 0.0005


class TextService:
    def __init__(self, launch: Launch) -> None:
        settings = launch.settings
        # Plug-ins first, since importing one may register a chat template.
        self._plugins = load_logits_processors(settings.logits_processors)
        self._model = None if settings.skip_tokenizer_init else ModelText(settings)
        self._streams: dict[int, Stream] = {}
        self._progress, self._closed = 0, False
        self._calls = ThreadPoolExecutor(CALL_THREADS, thread_name_prefix="prepare")
        # These may wait seconds for the grammar checker, and must not keep the others waiting.
        self._grammar_calls = ThreadPoolExecutor(CALL_THREADS, thread_name_prefix="grammar")
        self._inbox: Inbox[ToPostprocess] = Inbox(launch.network, ToPostprocess)
        self._router = Outbox(launch.network, launch.router_address)
        self._pulse = Pulse(
            self._router,
            lambda: Heartbeat(
                actor=launch.actor, progress=self._progress, attempts=list(self._streams)
            ),
        )

    def describe(self) -> TextInfo:
        return TextInfo(
            address=self._inbox.address,
            has_plugins=bool(self._plugins),
            has_template=bool(self._model and self._model.conversation),
        )

    def vocabulary(self) -> Vocabulary | None:
        return self._model.vocabulary if self._model else None

    def vocab_size(self) -> int | None:
        return self._model.vocabulary.size if self._model else None

    def run(self) -> None:
        """Serve until `close`."""
        sys.setswitchinterval(SWITCH_SECONDS)
        try:
            while not self._closed:
                self._progress += 1
                for message in self._inbox.drain(HEARTBEAT_SECONDS / 2):
                    self._progress += 1
                    self._handle(message)
        finally:
            self.close()
            for calls in (self._calls, self._grammar_calls):
                calls.shutdown(cancel_futures=True)
            self._inbox.close()
            if self._model:
                self._model.checker.close()

    def close(self) -> None:
        self._closed = True
        self._pulse.close()
        self._router.close()

    def _handle(self, message: ToPostprocess) -> None:
        match message:
            case Step():
                self._step(message.tokens)
            case Open():
                self._open(message.attempt)
            case Abort(number, None):
                self._streams.pop(number, None)
            case Abort(number, int(choice)) if stream := self._streams.get(number):
                stream.forget(choice)
                if not stream.positions:
                    del self._streams[number]
            case Prepare() if needs_grammar(message.request):
                self._grammar_calls.submit(self._answer, message)
            case Prepare() | Detokenize():
                self._calls.submit(self._answer, message)

    def _open(self, attempt: Attempt) -> None:
        try:
            self._streams[attempt.number] = Stream(attempt, self._model)
        except Exception as error:
            choice, tokens = next(iter(attempt.choices.items()))
            self._router.send(Deltas([_failure(attempt.number, choice, len(tokens), error)]))
        self._router.send(Opened(attempt.number))

    def _step(self, tokens: list[Sampled]) -> None:
        reply = Deltas([])
        for sampled in tokens:
            stream = self._streams.get(sampled.attempt)
            if stream is None:
                continue
            try:
                if delta := stream.push(sampled):
                    reply.deltas.append(delta)
                if stream.positions:
                    continue
            except Gap:
                reply.gaps.append(sampled.attempt)
            except Exception as error:
                reply.deltas.append(
                    _failure(sampled.attempt, sampled.choice, sampled.position, error)
                )
            del self._streams[sampled.attempt]
        if reply.deltas or reply.gaps:
            self._router.send(reply)

    def _answer(self, call: Prepare | Detokenize) -> None:
        try:
            if isinstance(call, Prepare):
                self._router.send(prepare(call, self._model, self._plugins))
            else:
                self._router.send(self._detokenize(call))
        except BaseException as error:  # a panic in a Rust library is no `Exception`
            log.exception("A call failed")
            message = f"cannot be processed: {error!r:.300}"
            if isinstance(call, Prepare):
                param = "messages" if call.request.chat else "prompt"
                self._router.send(Prepared(call.call, [Problem(param, message)]))
            else:
                self._router.send(Detokenized(call.call, [Problem("tokens", message)]))

    def _detokenize(self, call: Detokenize) -> Detokenized:
        if self._model is None:
            return Detokenized(call.call, [Problem("tokens", f"decoding {NEEDS_TOKENIZER}")])
        return Detokenized(call.call, text=self._model.tokenizer.decode(call.token_ids))


def _failure(attempt: int, choice: int, position: int, error: Exception) -> Delta:
    log.exception("Attempt %d failed", attempt)
    return Delta(attempt, choice, position, None, error=f"Making text failed: {error!r:.300}")
