"""A program that compiles grammars on the real vocabulary, and dies of those that are too much.

llguidance's own limits do not bound it: a wide schema compiles for minutes, and a long chain of
rules overflows its stack. So a grammar is tried here first, under a timer and on a smaller stack
than a worker's. The first line of input is a `Vocabulary`; each later `Trial` gets a `Verdict`.
"""

import json
import resource
import signal
import sys
import threading
import time
from typing import Any

import msgspec
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from llguidance.gbnf_to_lark import gbnf_to_lark
from msgspec import Struct

STACK_BYTES = 2**21


class Trial(Struct):
    parts: list[dict[str, Any]]  # llguidance's `grammars`, of which some may still be `gbnf`
    seconds: float  # of CPU, so that the verdict does not depend on the load


class Verdict(Struct):
    seconds: float
    grammar: str = ""
    warnings: list[str] = []
    error: str | None = None


def judge(parts: list[dict[str, Any]], tokens: LLTokenizer) -> tuple[str, list[str]]:
    for part in parts:
        if "gbnf" in part:
            part["lark_grammar"] = gbnf_to_lark(part.pop("gbnf"))
    grammar = json.dumps({"grammars": parts}, ensure_ascii=False)
    matcher = LLMatcher(tokens, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
    warnings = matcher.get_grammar_warnings()
    matcher.compute_bitmask()  # some limits, and a grammar that matches nothing, show only now
    if matcher.is_error():
        raise ValueError(matcher.get_error())
    return grammar, warnings


def serve() -> None:
    vocabulary = json.loads(sys.stdin.buffer.readline())
    tokens = None
    for line in sys.stdin.buffer:
        started = time.process_time()
        try:
            ends = vocabulary["end_token_ids"] or None
            tokens = tokens or LLTokenizer(vocabulary["guidance"], vocabulary["size"], ends)
            trial = msgspec.json.decode(line, type=Trial)
            started = time.process_time()
            signal.setitimer(signal.ITIMER_PROF, trial.seconds)  # unhandled, it ends the process
            verdict = Verdict(0, *judge(trial.parts, tokens))
        except Exception as error:  # the GBNF converter raises bare ones
            verdict = Verdict(0, error=str(error))
        signal.setitimer(signal.ITIMER_PROF, 0)
        verdict.seconds = time.process_time() - started
        sys.stdout.buffer.write(msgspec.json.encode(verdict) + b"\n")
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(STACK_BYTES)
    threading.Thread(target=serve).start()
