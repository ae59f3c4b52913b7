"""What OpenAI's and vLLM's clients get from chat and completions, on real weights."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import openai
import pydantic
import pytest

from tests.server import CAT, DOG, EOS, THE, text_of, user

CATS = {"prompt": "Hi", "logit_bias": {CAT: 100}}
TALE = "A heron stood in the shallows all morning, and the fish learned to swim around it. "
SWITCH = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]}
SWITCH |= {"additionalProperties": False}


def both_ways(client, **body):
    """The unstreamed answer, once the stream has been found to add up to it."""
    whole = client.ok(**body)
    parts = [part for chunk in client.chunks(**body) for part in chunk["choices"]]
    for choice in whole["choices"]:
        own = [part for part in parts if part["index"] == choice["index"]]
        assert "".join(map(text_of, own)) == text_of(choice)
        *unfinished, last = [part["finish_reason"] for part in own]
        assert last == choice["finish_reason"] and not any(unfinished)
        for key, values in (choice["logprobs"] or {}).items():
            assert [v for part in own if part["logprobs"] for v in part["logprobs"][key]] == values
    return whole


async def test_the_openai_client_streams_a_sensible_answer(server, client):
    async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="none") as api:
        stream = await api.chat.completions.create(
            model=client.model,
            messages=user("Which city is the capital of Italy?"),
            temperature=0,
            max_tokens=20,
            stream=True,
        )
        chunks = [chunk async for chunk in stream]
    assert chunks[0].choices[0].delta.role == "assistant"
    assert "Rome" in "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert {chunk.system_fingerprint for chunk in chunks} == {
        server.members(model=client.model)[0]["fingerprint"]
    }


def test_the_openai_client_parses_nested_models(server, client):
    class Pet(pydantic.BaseModel):
        legs: int = pydantic.Field(ge=0, le=8)
        kind: str = pydantic.Field(max_length=6)

    class Home(pydantic.BaseModel):
        pets: list[Pet] = pydantic.Field(min_length=1, max_length=1)

    api = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
    answer = api.chat.completions.parse(
        model=client.model, messages=user("My dog."), response_format=Home, temperature=0
    )
    assert isinstance(answer.choices[0].message.parsed.pets[0], Pet)


@pytest.mark.parametrize(
    ("stop", "text", "tokens", "reason"),
    [
        (["t c"], " ca", 2, "t c"),
        ([" cat cat cat", "at cat"], " c", 2, "at cat"),
        ([" cat cats"], " cat" * 5, 5, None),
        ([*"0123456789", "ca"], " ", 1, "ca"),
    ],
    ids=["across tokens", "first to complete", "held text is released", "many"],
)
def test_stop_strings(client, stop, text, tokens, reason):
    reply = both_ways(client, **CATS, stop=stop, max_tokens=5)
    (choice,) = reply["choices"]
    assert (choice["text"], choice["stop_reason"]) == (text, reason)
    assert reply["usage"]["completion_tokens"] == tokens


def test_prompt_lists_and_n_are_indexed_and_counted_once(client):
    ask = {"n": 3, "temperature": 1, "seed": 9, "max_tokens": 4, "ignore_eos": True, "logprobs": 1}
    reply = both_ways(client, prompt=[[THE, CAT], [THE, DOG, THE]], **ask)
    texts = [choice["text"] for choice in reply["choices"]]
    assert [choice["index"] for choice in reply["choices"]] == list(range(6))
    assert len(set(texts)) > 3
    assert texts[3:] == [c["text"] for c in client.ok(prompt=[THE, DOG, THE], **ask)["choices"]]
    *others, last = client.chunks(prompt=["a", "b"], **ask, stream_options={"include_usage": True})
    assert last["choices"] == [] and not any(chunk["usage"] for chunk in others)
    assert (last["usage"]["prompt_tokens"], last["usage"]["completion_tokens"]) == (2, 24)


@pytest.mark.parametrize("start", [{"prompt": "Hi"}, {"messages": user()}], ids=["text", "chat"])
def test_chunks_that_are_encoded_once_equal_those_built_for_each_token(server, start):
    ask = start | {"n": 2, "temperature": 2, "seed": 3, "max_tokens": 20, "request_id": "same"}
    ask |= {"thinking_token_budget": 2, "stream_options": {"include_usage": True}}

    def chunks(**more):
        *chunks, _ = server.client("thinker").chunks(**ask, **more)
        for chunk in chunks:
            for holder in (chunk, chunk["choices"][0]):
                for key in ("created", "token_ids", "prompt_token_ids"):
                    holder.pop(key, None)
        return sorted(chunks, key=lambda chunk: chunk["choices"][0]["index"])

    assert chunks() == chunks(return_token_ids=True)


def test_a_drawn_seed_replays_the_answer(client):
    ask = {"prompt": "Once", "temperature": 1.5, "max_tokens": 6}
    first, second = client.post(**ask), client.post(**ask, seed=-1)
    assert first.headers["x-baton-seed"] != second.headers["x-baton-seed"]
    seed = int(first.headers["x-baton-seed"])
    assert client.text(**ask, seed=seed) == first.json()["choices"][0]["text"]


def test_the_same_bits_alone_cached_under_load_scored_and_on_another_replica(server, smol):
    ask = {"prompt": TALE * 4, "max_tokens": 12, "logprobs": 2, "return_token_ids": True}
    ask |= {"temperature": 1, "seed": 1, "ignore_eos": True}
    alone, cached = smol.ok(**ask), smol.ok(**ask)
    assert alone["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
    assert cached["usage"]["prompt_tokens_details"]["cached_tokens"] >= 64
    crowd = [ask, *({"prompt": f"{i} {TALE * i}", "max_tokens": 3 * i} for i in range(1, 5))]
    with ThreadPoolExecutor(len(crowd)) as threads:
        loaded, *_ = threads.map(lambda body: smol.ok(**body), crowd)
    elsewhere = server.client("smol-2").ok(**ask)
    assert alone["choices"] == cached["choices"] == loaded["choices"] == elsewhere["choices"]
    (choice,) = alone["choices"]
    text = choice["prompt_token_ids"] + choice["token_ids"]
    scored = smol.choice(prompt=text, echo=True, max_tokens=0, logprobs=2)["logprobs"]
    assert scored["token_logprobs"][-12:] == choice["logprobs"]["token_logprobs"]


@pytest.mark.parametrize("new", [0, 2])
def test_echo_scores_the_prompt(client, new):
    reply = both_ways(
        client, prompt=["The cat sat", "A dog"], echo=True, logprobs=1, max_tokens=new
    )
    for choice, length in zip(reply["choices"], (3, 2), strict=True):
        scores = choice["logprobs"]
        assert len(scores["tokens"]) == length + new and "".join(scores["tokens"]) == choice["text"]
        assert [value is None for value in scores["token_logprobs"]][:2] == [True, False]
        ends = [len("".join(scores["tokens"][:i])) for i in range(length + new)]
        assert scores["text_offset"] == ends


def test_the_context_clamps_max_tokens_and_can_be_scored_whole(server):
    client = server.client("thinker")
    reply = client.ok(prompt=[THE] * 1021, max_tokens=10**6, ignore_eos=True)
    assert (reply["usage"]["total_tokens"], reply["choices"][0]["finish_reason"]) == (
        1024,
        "length",
    )
    scored = client.choice(prompt=[THE] * 1024, echo=True, max_tokens=0, logprobs=0)
    assert len(scored["logprobs"]["token_logprobs"]) == 1024


def test_sharp_sampling_is_greedy(client):
    ask = {"prompt": "Monday, Tuesday,", "max_tokens": 3}
    sharp = [
        {"temperature": 1e-40},
        *({"temperature": 1} | s for s in ({"top_p": 1e-9}, {"top_k": 1})),
    ]
    assert {client.text(**ask, **mode) for mode in sharp} == {client.text(**ask)}


def test_loose_messages_read_as_plain_ones(server, client):
    def tokens(messages, **extra):
        body = {"model": client.model, "messages": messages, **extra}
        return server.http.post("/tokenize", json=body).json()["tokens"]

    plain = [{"role": "system", "content": "Be kind"}, {"role": "assistant", "content": "Yes"}]
    loose = [
        {"role": "developer", "content": [{"type": "text", "text": "Be kind"}]},
        {"role": "assistant", "content": "Yes", "tool_calls": None, "id": 3},
    ]
    assert tokens(loose + user(), tools=[]) == tokens(plain + user())
    reply = client.ok(messages=loose + user(), tools=[], tool_choice="auto", max_tokens=1.0)
    assert reply["usage"]["prompt_tokens"] == len(tokens(plain + user()))


def test_tokenize_and_detokenize_are_inverse(server, client):
    text = "Ærø 🦩 <|im_end|>"
    counted = server.http.post("/tokenize", json={"model": client.model, "prompt": text}).json()
    assert (counted["count"], counted["max_model_len"]) == (len(counted["tokens"]), 1024)
    back = server.http.post(
        "/detokenize", json={"model": client.model, "tokens": counted["tokens"]}
    )
    assert back.json() == {"prompt": text}


@pytest.mark.parametrize(
    "spelling",
    [
        {"structured_outputs": {"json": SWITCH}},
        {"structured_outputs": {"json": json.dumps(SWITCH), "disable_any_whitespace": True}},
        {"guided_json": SWITCH},
        {"nvext": {"guided_json": SWITCH}},
        {
            "response_format": {
                "type": "json_schema",
                "json_schema": {"name": "s", "schema": SWITCH},
            }
        },
    ],
)
def test_a_schema_holds_even_when_the_model_only_wants_whitespace(server, spelling):
    ask = {"prompt": "Hi", "logit_bias": {198: 100, 216: 100}, "max_tokens": 200}
    choice = server.client("thinker").choice(**ask, **spelling)
    assert choice["finish_reason"] == "stop"
    jsonschema.validate(json.loads(choice["text"]), SWITCH)


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"regex": "[x-z]{2}[0-9]"}, "[x-z]{2}[0-9]"),
        ({"choice": ['"a"\n\\ (b|c)*']}, re.escape('"a"\n\\ (b|c)*')),
        ({"grammar": 'root ::= "go " way\nway ::= "left" | "right"'}, "go (left|right)"),
        ({"grammar": 'start: "go " WAY\nWAY: /up|down/'}, "go (up|down)"),
    ],
)
def test_constraints_hold_and_outrank_min_tokens(client, constraint, pattern):
    ask = {"messages": user(), "max_tokens": 40, "min_tokens": 30, "ignore_eos": True}
    assert re.fullmatch(pattern, client.text(**ask, structured_outputs=constraint))


def test_a_character_is_never_split(client):
    ask = {"messages": user(), "structured_outputs": {"choice": ["🦩鼗"]}, "logprobs": True}
    (choice,) = both_ways(client, **ask)["choices"]
    data = bytes(byte for entry in choice["logprobs"]["content"] for byte in entry["bytes"])
    assert choice["message"]["content"] == "🦩鼗" and data.startswith("🦩鼗".encode())
    assert text_of(both_ways(client, **ask, max_tokens=1)["choices"][0]) == "\ufffd"


def test_a_failure_while_sampling_harms_no_neighbour(client):
    ask = CATS | {"max_tokens": 12}
    with ThreadPoolExecutor(1) as threads:
        neighbour = threads.submit(client.text, **ask)
        *tokens, last = client.chunks(**ask, vllm_xargs={"sabotage": "raise", "at": 2})
        empty = client.post(prompt="Hi", allowed_token_ids=[EOS], min_tokens=1)
    assert len(tokens) == 2 and "sabotaged" in last["error"]["message"]
    assert empty.status_code == 400 and "no token" in empty.text.lower()
    assert neighbour.result() == " cat" * 12


def test_the_models_own_defaults_yield_to_the_requests(server):
    odd, ask = server.client("odd"), {"prompt": "Hi", "max_tokens": 6}
    assert (
        odd.text(**ask, temperature=2) == odd.text(**ask) != odd.text(**ask, temperature=2, top_k=0)
    )


def test_rows_beyond_the_tokenizer_are_never_drawn(server):
    ask = {"prompt": "Hi", "temperature": 2, "top_k": 0, "max_tokens": 100, "ignore_eos": True}
    assert max(server.client("odd").choice(**ask, return_token_ids=True)["token_ids"]) < 49152
    assert "49152" in server.client("odd").refused(prompt=[50_000])["message"]
