"""Properties of validation, over every route's rows."""

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from protocol.request import Request
from router.contract.field import Served
from router.contract.validation import validate
from router.dialects import ROUTES

SERVED = Served(vocab_size=100, max_logprobs=5, has_plugins=True, defaults={})
WORDS = "type text role user content name function json schema json_schema regex choice 7 auto"
words = st.sampled_from(WORDS.split())
scalars = st.none() | st.booleans() | st.integers(-2, 200) | st.integers() | words
scalars |= st.floats(allow_nan=False, allow_infinity=False)
values = st.recursive(
    scalars, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(words, inner, max_size=3)
)


@pytest.mark.parametrize("route", ROUTES, ids=lambda route: route.path)
@settings(derandomize=True, deadline=None, max_examples=120)
@given(data=st.data())
def test_any_body_gives_named_problems_and_a_request_that_can_travel(route, data):
    names = sorted({row.name.partition(".")[0] for row in route.fields})
    body = route.example | data.draw(st.dictionaries(st.sampled_from(names), values, max_size=6))
    checked = validate(body, route.fields, SERVED, route.defaults)
    assert {problem.param.partition(".")[0] for problem in checked.problems} <= set(names)
    sent = msgspec.msgpack.encode(checked.request)
    assert msgspec.msgpack.decode(sent, type=Request) == checked.request
