"""From the bytes of a body to its JSON object, within the limits and with no value lost unseen.

The standard library's decoder is the one that shows repeated keys. Its hooks are Python, so on a
thread it also lets go of the GIL, and other clients' streams go on during a huge body.
"""

import json
import math
from typing import Any

import msgspec

from protocol.errors import shown
from router.contract.limits import MAX_BRACKETS, MAX_COMMAS, MAX_QUOTES
from router.errors import ApiError

COUNTED = (
    (b"[{", MAX_BRACKETS, f"{MAX_BRACKETS} arrays and objects"),
    (b",", MAX_COMMAS, f"{MAX_COMMAS} values (counted by commas)"),
    (b'"', MAX_QUOTES, f"{MAX_QUOTES // 2} strings and keys (counted by quotes)"),
)
UNCOUNTED = bytes(set(range(256)).difference(*(marks for marks, _, _ in COUNTED)))


def decode_body(data: bytes | bytearray) -> tuple[dict[str, Any], list[str]]:
    """The body, and the keys that lost a value: of a key that is repeated, the last one holds."""
    _check_counts(data)
    overwritten: list[str] = []

    def as_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if key in found and found[key] not in (None, value):
                overwritten.append(key)
            found[key] = value
        return found

    try:
        text = data.decode("utf-8-sig")
        msgspec.json.decode(text, type=msgspec.Raw)  # `json` would let NaN and lone surrogates by
        body = json.loads(text, object_pairs_hook=as_object, parse_int=_integer, parse_float=_float)
    except RecursionError:
        raise ApiError(400, "The body is nested too deeply.") from None
    except ValueError as error:
        escaped = b"\\ud" in data or b"\\uD" in data
        hint = " A lone surrogate such as \\ud83d is no character." if escaped else ""
        raise ApiError(400, f"The body is not valid JSON: {str(error)[:200]}.{hint}") from None
    if not isinstance(body, dict):
        raise ApiError(400, f"The body must be a JSON object; got {shown(body)}.")
    return body, overwritten


def _check_counts(data: bytes | bytearray) -> None:
    """Before decoding, since each value then takes memory."""
    found = data.translate(None, UNCOUNTED)
    for marks, limit, words in COUNTED:
        if sum(map(found.count, marks)) > limit:
            raise ApiError(413, f"The body holds more than {words}.")


def _integer(digits: str) -> int:
    """Plain `int` would keep the GIL through a whole array of token ids."""
    return int(digits)


def _float(digits: str) -> float:
    if math.isinf(number := float(digits)):
        raise ValueError(f"the number {shown(digits)} is out of range")
    return number
