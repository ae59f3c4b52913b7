"""Readers of the fields that are checked against the vocabulary."""

import heapq
import re
from collections.abc import Callable, Collection, Iterable
from typing import Any

from protocol.errors import shown
from router.contract.field import Invalid, Served, Values

MAX_NAMED = 1000  # bad keys or ids in one message; the rest are counted
DECIMAL = re.compile(r"\+?0*([0-9]{1,12})")


def _listed(items: Collection[Any]) -> str:
    """In order. To sort them all would hold up every stream."""
    more = f" and {len(items) - MAX_NAMED} more" if len(items) > MAX_NAMED else ""
    return ", ".join(map(shown, heapq.nsmallest(MAX_NAMED, items))) + more


def _range(size: int) -> str:
    return f"token ids from 0 to {size - 1} (the vocabulary size is {size})"


def _check_ids(ids: Iterable[int], served: Served) -> None:
    if outside := {token for token in ids if not 0 <= token < served.vocabulary}:
        raise Invalid(f"must hold {_range(served.vocabulary)}; got {_listed(outside)}")


def token_ids(key: str) -> Callable[[Any, Served], Values]:
    def read(ids: tuple[int, ...], served: Served) -> Values:
        _check_ids(ids, served)
        return {key: ids}

    return read


def read_prompt(prompt: str | list[Any], served: Served) -> Values:
    single = isinstance(prompt, str) or all(type(item) is int for item in prompt)
    prompts = (prompt,) if single else tuple(prompt)
    if any(type(item) is int or item == [] for item in prompts):
        raise Invalid(f"must be a string, token ids, or an array of either; got {shown(prompt)}")
    _check_ids((token for item in prompts if isinstance(item, list) for token in item), served)
    return {"prompts": prompts}


def read_logit_bias(raw: dict[str, Any], served: Served) -> Values:
    bias: dict[int, float] = {}
    spellings: dict[int, str] = {}
    bad_keys, bad_values, ignored = [], [], []
    for key, value in raw.items():
        size = served.vocabulary
        decimal = DECIMAL.fullmatch(key) if len(key) < 100 else None
        if not decimal or (token := int(decimal[1])) >= size:
            bad_keys.append(key)
        elif type(value) in (int, float):
            clamped = float(max(-100, min(100, value)))
            if bias.get(token, clamped) != clamped:  # as with a repeated key, the last one holds
                ignored.append(f"logit_bias.{spellings[token]}")
            bias[token], spellings[token] = clamped, key
        if type(value) not in (int, float) and value is not None:
            bad_values.append(key)
    faults = []
    if bad_keys:
        faults.append(f"keys must be {_range(served.vocabulary)}; got {_listed(bad_keys)}")
    if bad_values:
        faults.append(f"values must be numbers, unlike those of {_listed(bad_values)}")
    if faults:
        raise Invalid("; ".join(faults))
    return {"logit_bias": bias, "ignored": ignored}


def logprob_count(key: str) -> Callable[[Any, Served], Values]:
    """The deployment's `max_logprobs` is the only cap. In both, -1 is the whole vocabulary."""

    def read(asked: int, served: Served) -> Values:
        count, cap = served.vocabulary if asked == -1 else asked, served.max_logprobs
        if cap == -1 and served.vocab_size is not None:
            cap = served.vocab_size
        if cap != -1 and count > cap:
            raise Invalid(f"must be at most {cap}, this server's max_logprobs; got {asked}")
        return {key: min(count, served.vocab_size or count)}

    return read
