"""A checkpoint's tokenizer: text to token ids, and each token's true bytes."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec
import tokenizers
from tokenizers.pre_tokenizers import Metaspace

from protocol.checkpoint import read_json
from protocol.errors import StartupError

# Byte-level BPE spells the printable Latin-1 bytes as themselves, and the rest from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_UNPRINTABLE = sorted(set(range(256)) - set(_PRINTABLE))
_TO_LATIN_1 = {0x100 + place: byte for place, byte in enumerate(_UNPRINTABLE)}
_BYTE_PIECE = re.compile(r"<0x([0-9A-Fa-f]{2})>")

_FIRST_WINDOW = 2**18  # characters; a longer text is measured from its end, in doubling windows
_CUT_MARGIN = 1024  # tokens after a window's start that the cut may have changed


class Tokenizer:
    """For any number of threads."""

    def __init__(self, folder: Path) -> None:
        self.config = read_json(folder, "tokenizer_config.json")
        self.named_tokens = _named_tokens(
            read_json(folder, "special_tokens_map.json") | self.config
        )
        self._backend = _load(folder / "tokenizer.json")
        self._add_configured_tokens()
        added = self._backend.get_added_tokens_decoder()
        self.added_ids = {token.content: token_id for token_id, token in added.items()}
        self.special_ids = frozenset(token_id for token_id, token in added.items() if token.special)

        steps = _decoder_steps(self._backend)
        byte_level = "ByteLevel" in steps
        if not byte_level and not steps.keys() & {"ByteFallback", "Metaspace"}:
            raise StartupError(
                f"The tokenizer in {folder} is neither byte-level nor SentencePiece-style. "
                "Name another with `tokenizer`, or set `skip_tokenizer_init`."
            )
        if "ByteFallback" in steps:
            self._update_llama_spacing(read_json(folder, "config.json").get("model_type"))
        # SentencePiece puts a space before a text, and takes it off again in decoding.
        self.strips_first_space = bool(steps.get("Strip", {}).get("start")) or (
            steps.get("Metaspace", {}).get("prepend_scheme", "never") != "never"
        )
        vocabulary = self._backend.get_vocab(with_added_tokens=True)
        self.token_bytes = [b""] * (max(vocabulary.values()) + 1)
        for piece, token_id in vocabulary.items():
            if token_id in self.special_ids or (byte_level and token_id in added):
                self.token_bytes[token_id] = piece.encode()
            else:
                self.token_bytes[token_id] = (_byte_level if byte_level else _sentencepiece)(piece)

        self.implied_ids = frozenset(self.encode("", add_special_tokens=True))  # BOS, as a rule

    def _add_configured_tokens(self) -> None:
        """`tokenizer_config.json` may hold tokens that `tokenizer.json` lacks."""
        known = {token.content for token in self._backend.get_added_tokens_decoder().values()}
        listed = self.config.get("added_tokens_decoder", {})
        for _, fields in sorted(listed.items(), key=lambda item: int(item[0])):
            if fields["content"] not in known:
                self._backend.add_tokens([tokenizers.AddedToken(**fields)])
                known.add(fields["content"])
        self._backend.add_special_tokens([t for t in self.named_tokens.values() if t not in known])

    def _update_llama_spacing(self, model_type: str | None) -> None:
        """Old Llama files put a space after each special token. `transformers` overrules them."""
        is_llama = self.config.get("tokenizer_class") in ("LlamaTokenizer", "LlamaTokenizerFast")
        if is_llama and model_type != "phi3":
            scheme = "always" if self.config.get("legacy") else "first"
            if self.config.get("add_prefix_space") is False:
                scheme = "never"
            self._backend.normalizer = None
            self._backend.pre_tokenizer = Metaspace(prepend_scheme=scheme, split=False)

    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        # The batch call releases the GIL, and plain `encode` does not.
        (encoding,) = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return encoding.ids

    def encode_tail(
        self, text: str, count: int, add_special_tokens: bool
    ) -> tuple[list[int], bool]:
        """The text's ids and True; or, for a huge text, more than `count` last ones and False."""
        window = _FIRST_WINDOW
        while True:
            ids = self.encode(text[-window:], add_special_tokens=add_special_tokens)
            if window >= len(text):
                return ids, True
            if len(ids) > count + _CUT_MARGIN:
                return ids[_CUT_MARGIN:], False
            window *= 2

    def decode(self, token_ids: Iterable[int]) -> str:
        """A whole text, special tokens included."""
        text = b"".join(map(self.token_bytes.__getitem__, token_ids)).decode(errors="replace")
        return text.removeprefix(" ") if self.strips_first_space else text

    def pieces(self, token_ids: Iterable[int]) -> list[str]:
        """Tokens as the vocabulary spells them."""
        return [self._backend.id_to_token(token_id) or "" for token_id in token_ids]

    def serialize(self) -> str:
        return self._backend.to_str()


def _load(path: Path) -> tokenizers.Tokenizer:
    try:
        backend = tokenizers.Tokenizer.from_file(str(path))
    except Exception as error:
        raise StartupError(
            f"Cannot load {path}: {error}. "
            "Name a model that has that file with `tokenizer`, or set `skip_tokenizer_init`."
        ) from error
    backend.no_padding()
    backend.no_truncation()
    return backend


def _named_tokens(config: dict[str, Any]) -> dict[str, str]:
    """`bos_token` and its like, which templates use. Each is a string or has a `content`."""
    tokens = {
        name: token.get("content") if isinstance(token, dict) else token
        for name, token in config.items()
        if name.endswith("_token")
    }
    return {name: token for name, token in tokens.items() if token and isinstance(token, str)}


def _decoder_steps(backend: tokenizers.Tokenizer) -> dict[str, dict[str, Any]]:
    if backend.decoder is None:
        return {}
    decoder = msgspec.json.decode(backend.decoder.__getstate__())
    return {step["type"]: step for step in decoder.get("decoders", [decoder])}


def _byte_level(piece: str) -> bytes:
    try:
        return piece.translate(_TO_LATIN_1).encode("latin-1")
    except UnicodeEncodeError:
        return piece.encode()


def _sentencepiece(piece: str) -> bytes:
    byte = _BYTE_PIECE.fullmatch(piece)
    return bytes.fromhex(byte[1]) if byte else piece.replace("▁", " ").encode()
