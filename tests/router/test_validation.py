"""Validation with no server: its properties over every route's rows, and second spellings."""

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from protocol.request import Request
from router.contract.field import Served
from router.contract.validation import validate
from router.dialects import ROUTES, Messages, Responses
from router.dialects import ChatCompletions as Chat
from tests.server import user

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


def said(**keys):
    return {"messages": [*user(), {"role": "assistant", **keys}]}


THOUGHT = {"type": "thinking", "thinking": "a"}
SPACED = {"structured_outputs": {"json_object": True, "whitespace_pattern": " "}}
TAG = {"type": "structural_tag", "format": {"type": "any_text"}}
SUMMED_UP = {
    "type": "reasoning",
    "content": "a",
    "summary": [{"type": "summary_text", "text": "b"}],
}
THINKING = {"thinking": {"type": "enabled"}}


@pytest.mark.parametrize(
    ("route", "body", "lost"),
    [
        (Chat, {"logit_bias": {"7": 1, "07": 2, "+7": 2}}, ["logit_bias.7"]),
        (Chat, {"logit_bias": {"7": 100, "07": 200}}, []),
        (Chat, said(reasoning="a", reasoning_content="b"), ["messages[].reasoning_content"]),
        (Chat, said(reasoning="a", reasoning_content="a", content=[THOUGHT]), []),
        (Chat, said(reasoning="b", content=[THOUGHT]), ["messages[].content[].thinking"]),
        (Chat, said(content=[THOUGHT | {"text": "b"}]), ["messages[].content[].text"]),
        (Chat, said(content="a", refusal="b"), ["messages[].refusal"]),
        (Chat, said(refusal="b"), []),
        (Chat, SPACED | {"guided_whitespace_pattern": ""}, ["guided_whitespace_pattern"]),
        (Chat, SPACED | {"guided_whitespace_pattern": " "}, []),
        (Chat, {"response_format": TAG | {"triggers": ["<"]}}, ["response_format.triggers"]),
        (Chat, {"response_format": TAG | {"type": "text"}}, ["response_format.format"]),
        (Chat, {"nvext.guided_json": {}, "nvext": {"guided_json": {}}}, ["nvext.guided_json"]),
        (Responses, {"input": [*user(), SUMMED_UP]}, ["input[].summary"]),
        (
            Messages,
            THINKING | {"chat_template_kwargs": {"enable_thinking": False}},
            ["thinking.type"],
        ),
        (Messages, THINKING | {"chat_template_kwargs": {"enable_thinking": True}}, []),
    ],
)
def test_of_two_spellings_that_differ_the_one_that_is_lost_is_named(route, body, lost):
    checked = validate(route.example | body, route.fields, SERVED, route.defaults)
    assert (checked.problems, checked.ignored) == ([], lost)
