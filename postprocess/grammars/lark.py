"""Builds one llguidance grammar out of Lark expressions, and checks it on the real vocabulary."""

import json
import re
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from llguidance.gbnf_to_lark import gbnf_to_lark

from postprocess.tokenizer import Tokenizer
from protocol.messages import Vocabulary

MAX_GRAMMAR_CHARACTERS = 2**19
ANY_TEXT = "/(?s:.*)/"
_ANY_BYTES = '(~"a" | "a")'  # only a negation matches broken UTF-8
_LIMITS = LLParserLimits(verbose_errors=False)
_GBNF_RULE = re.compile(r"^[ \t]*[\w-]+[ \t]*::=", re.MULTILINE)
_SOURCE_EXCERPT = re.compile(r"\n *\d+ \| .*|\n<non-verbose/>.*", re.DOTALL)


class GrammarError(ValueError):
    """What is wrong with a client's grammar."""


def check_size(size: int) -> None:
    if size > MAX_GRAMMAR_CHARACTERS:
        raise GrammarError(f"it has {size} characters, and the limit is {MAX_GRAMMAR_CHARACTERS}")


def quoted(text: str) -> str:
    """A Lark string. Lark's lexer takes no raw DEL, which JSON leaves alone."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


class Guidance:
    """A model's vocabulary as llguidance sees it."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: Vocabulary) -> None:
        self.end_token_ids = vocabulary.end_token_ids
        self.tokens = LLTokenizer(
            vocabulary.guidance, n_vocab=vocabulary.size, eos_token=list(self.end_token_ids) or None
        )
        # Tokens that no text in a grammar matches: they must be named by id.
        self.markers = {
            text: token_id
            for text, token_id in tokenizer.added_ids.items()
            if self.tokens.is_special_token(token_id)
        }
        longest_first = sorted(self.markers, key=len, reverse=True)
        self._marker = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def split(self, text: str) -> list[str]:
        """Into marker tokens and the text between them."""
        return [part for part in self._marker.split(text) if part]


class Lark:
    """A grammar under construction. Methods return expressions for use in its rules."""

    def __init__(self, guidance: Guidance) -> None:
        self._guidance = guidance
        self._rules: list[str] = []
        self._parts: list[dict[str, Any]] = []

    def rule(self, body: str, options: str = "") -> str:
        name = f"rule_{len(self._rules)}"
        self._rules.append(f"{name}{options}: {body}")
        return name

    def terminal(self, body: str) -> str:
        """A regular expression, which the lexer matches without the parser."""
        name = f"TERMINAL_{len(self._rules)}"
        self._rules.append(f"{name}: {body}")
        return name

    def part(self, **source: Any) -> str:
        """A grammar with names, options and a `$ref` root of its own."""
        self._parts.append({"name": f"part_{len(self._parts)}", **source})
        return f"@{self._parts[-1]['name']}"

    def grammar(self, source: str) -> str:
        """A client's own, in GBNF or Lark."""
        check_size(len(source))
        if _GBNF_RULE.search(source):
            try:
                source = gbnf_to_lark(source)
            except Exception as error:  # the converter raises bare exceptions
                raise GrammarError(f"as GBNF: {_brief(str(error))}") from error
        return self.part(lark_grammar=source)

    def regex(self, pattern: str) -> str:
        check_size(len(pattern))
        (wrapped,) = json.loads(LLMatcher.grammar_from_regex(pattern))["grammars"]
        return self.part(lark_grammar=wrapped["lark_grammar"])

    def markup(self, text: str) -> str:
        """This text, with the model's marker tokens where it spells them."""
        markers = self._guidance.markers
        parts = self._guidance.split(text)
        return " ".join(f"<[{markers[p]}]>" if p in markers else quoted(p) for p in parts) or '""'

    def text_until(self, end: str) -> str:
        """Free text, and then `end`."""
        first, *rest = self._guidance.split(end)
        lead = self.rule(f"{ANY_TEXT} {quoted(first)}", "[lazy]")
        if first in self._guidance.markers:  # the model may also spell it out
            lead = f"({lead} | {ANY_TEXT} {self.markup(first)})"
        return f"{lead} {self.markup(''.join(rest))}"

    def tokens_until(self, end: str) -> str:
        """The same, but `end` may come after any token, even one that splits a character."""
        marker = self._guidance.markers.get(self._guidance.split(end)[0])
        if marker is None:
            return self.rule(f"{_ANY_BYTES} {quoted(end)}", "[lazy]")
        excluded = ",".join(map(str, sorted({marker, *self._guidance.end_token_ids})))
        return f"<[^{excluded}]>* {self.markup(end)}"

    def build(self, start: str) -> tuple[str, list[str]]:
        """The grammar, and what it had to leave unenforced. Compiling releases the GIL."""
        main = {"name": "main", "lark_grammar": "\n".join([f"start: {start}", *self._rules])}
        grammar = json.dumps({"grammars": [main, *self._parts]}, ensure_ascii=False)
        check_size(len(grammar))
        matcher = LLMatcher(self._guidance.tokens, grammar, log_level=0, limits=_LIMITS)
        warnings = matcher.get_grammar_warnings()
        matcher.compute_bitmask()  # some limits, and a grammar that matches nothing, show only now
        if matcher.is_error():
            cause = _brief(_SOURCE_EXCERPT.sub("", matcher.get_error()))
            raise GrammarError(cause.replace("NoExtensionBias", "no output can match it"))
        return grammar, warnings


def _brief(message: str) -> str:
    line = " ".join(message.split())
    return line if len(line) < 400 else f"{line[:200]} ... {line[-200:]}"
