"""Builds one llguidance grammar out of Lark expressions and clients' own grammars."""

import json
import re
from typing import Any

from llguidance import LLMatcher

from postprocess.tokenizer import Tokenizer

MAX_GRAMMAR_CHARACTERS = 2**19
ANY_TEXT = "/(?s:.*)/"
_GBNF_RULE = re.compile(r"^[ \t]*[\w-]+[ \t]*::=", re.MULTILINE)


class GrammarError(ValueError):
    """What is wrong with a client's grammar."""


def check_size(size: int) -> None:
    if size > MAX_GRAMMAR_CHARACTERS:
        raise GrammarError(f"it has {size} characters, and the limit is {MAX_GRAMMAR_CHARACTERS}")


def quoted(text: str) -> str:
    """A Lark string. Lark's lexer takes no raw DEL, which JSON leaves alone."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


class Markers:
    """The tokens that llguidance matches by id and never as text: special ones, and `<tags>`."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.ids = {
            text: token_id
            for text, token_id in tokenizer.added_ids.items()
            if token_id in tokenizer.special_ids or (text[0], text[-1]) == ("<", ">")
        }
        longest_first = sorted(self.ids, key=len, reverse=True)
        self.pattern = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def split(self, text: str) -> list[str]:
        """Into markers and the text between them."""
        return [part for part in self.pattern.split(text) if part]


class Lark:
    """A grammar under construction. Methods return expressions for use in its rules."""

    def __init__(self, markers: Markers) -> None:
        self._markers = markers
        self._rules: list[str] = []
        self._parts: list[dict[str, Any]] = []

    def rule(self, body: str, options: str = "") -> str:
        name = f"rule_{len(self._rules)}"
        self._rules.append(f"{name}{options}: {body}")
        return name

    def part(self, **source: Any) -> str:
        """A grammar with names, options and a `$ref` root of its own."""
        self._parts.append({"name": f"part_{len(self._parts)}", **source})
        return f"@{self._parts[-1]['name']}"

    def grammar(self, source: str) -> str:
        """In GBNF or Lark."""
        check_size(len(source))
        return self.part(**{"gbnf" if _GBNF_RULE.search(source) else "lark_grammar": source})

    def regex(self, pattern: str) -> str:
        check_size(len(pattern))
        if (len(pattern) - len(pattern.rstrip("\\"))) % 2:  # llguidance would drop it
            raise GrammarError("it ends in a backslash that escapes nothing")
        (wrapped,) = json.loads(LLMatcher.grammar_from_regex(pattern))["grammars"]
        return self.part(lark_grammar=wrapped["lark_grammar"])

    def choice(self, strings: list[str]) -> str:
        """As one terminal, since the parser takes only so many alternatives."""
        check_size(sum(map(len, strings)) + len(strings))
        return self.part(lark_grammar=f"start: CHOICE\nCHOICE: {' | '.join(map(quoted, strings))}")

    def markup(self, text: str) -> str:
        """This text, with the model's marker tokens where it spells them."""
        ids, parts = self._markers.ids, self._markers.split(text)
        return (
            " ".join(f"<[{ids[part]}]>" if part in ids else quoted(part) for part in parts) or '""'
        )

    def text_until(self, end: str) -> str:
        """Free text, and then `end`."""
        first, *rest = self._markers.split(end)
        lead = self.rule(f"{ANY_TEXT} {quoted(first)}", "[lazy]")
        if first in self._markers.ids:  # spelt out or as its token, a reader sees the same
            lead = f"({lead} | {ANY_TEXT} {self.markup(first)})"
        return f"{lead} {self.markup(''.join(rest))}"

    def finish(self, start: str) -> list[dict[str, Any]]:
        parts = json.dumps(self._parts, ensure_ascii=False)
        check_size(len(parts) + sum(map(len, self._rules)))
        # llguidance tokenizes text that a grammar forces. Were that to spell a marker, it would
        # force the marker's token and then reject it.
        options = {"no_forcing": bool(self._markers.pattern.search(parts.replace("\\", "")))}
        lines = [f"%llguidance {json.dumps(options)}", f"start: {start}", *self._rules]
        return [{"name": "main", "lark_grammar": "\n".join(lines)}, *self._parts]
