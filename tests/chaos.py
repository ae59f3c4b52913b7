"""Kills actors under mixed requests, and demands the answers of a calm run.

Requests go in waves of ten, one of each kind, and each wave loses an actor at a seeded moment.
"""

import argparse
import os
import random
import re
import signal
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from tests.server import CAT, Server, events, until, user
from tests.tiny import write_llama

LEAD_BYTE = 187  # the token for 0xF0: after it, a character is always incomplete
LENGTH = 60
NOTE = {"type": "object", "properties": {"note": {"enum": ["Tromsø, " * 12]}}, "required": ["note"]}
TOOL = {"type": "function", "function": {"name": "write", "parameters": NOTE}}
HOT = {"temperature": 1, "ignore_eos": True}
KINDS = {
    "n above 1": HOT | {"n": 3},
    "sampling": HOT | {"top_p": 0.9, "top_k": 50, "min_p": 0.01},
    "penalties": {"frequency_penalty": 0.7, "presence_penalty": 0.4, "repetition_penalty": 1.3}
    | {"allowed_token_ids": list(range(300, 320))},
    "half a stop string": {"logit_bias": {CAT: 100}, "stop": " cat" * (LENGTH - 5) + " c"},
    "half a character": {"allowed_token_ids": [LEAD_BYTE]},
    "grammar": HOT | {"structured_outputs": {"regex": "(🦩[a-c]){20}"}},
    "plug-in": {"vllm_xargs": {"ngram_size": 2}, "allowed_token_ids": list(range(300, 340))},
    "tool call": HOT | {"messages": user(), "tools": [TOOL], "tool_choice": "required"},
    "echo": HOT | {"echo": True},
    "long prompt, unstreamed": HOT | {"stream": False},
}
POOL = {
    "num_workers": 2,
    "num_postprocess_workers": 2,
    "device": "cpu",
    "logits_processors": [
        "baton.plugins:NoRepeatNGram",
        *(f"tests.plugins:{name}" for name in ("Dawdler", "Saboteur", "Stateful")),
    ],
}


def make_wave(rng, number):
    wave = {}
    for index, (kind, fields) in enumerate(KINDS.items()):
        body = {"temperature": 0, "max_tokens": LENGTH, "seed": rng.getrandbits(32), "stream": True}
        body |= {"stream_options": {"include_usage": True}, "request_id": f"w{number}-{index}"}
        if "messages" in fields:
            body |= {"logprobs": True, "top_logprobs": 2}
        else:
            length = rng.randint(400, 900) if kind.startswith("long") else rng.randint(3, 80)
            body |= {"prompt": rng.choices(range(300, 9000), k=length), "logprobs": 2}
        wave[kind] = body | fields
    return wave


def ask(server, body, dawdle=0, progress=lambda: None):
    """All that a client can see of an answer, but for the time and the cached tokens."""
    xargs = body.get("vllm_xargs", {}) | {"dawdle": dawdle}
    path, body = server.client().request(body | {"vllm_xargs": xargs})
    chunks = []
    with server.http.stream("POST", path, json=body) as reply:
        assert reply.status_code == 200, reply.read()
        for chunk in (
            events(reply.iter_lines()) if body["stream"] else [reply.read() and reply.json()]
        ):
            if chunk is not None:
                assert "error" not in chunk, chunk
                del chunk["created"]
                (chunk["usage"] or {}).pop("prompt_tokens_details", None)
                chunks.append(chunk)
                progress()
    # Choices interleave as the scheduler pleases; each one's own order must hold.
    return sorted(
        chunks, key=lambda chunk: chunk["choices"][0]["index"] if chunk["choices"] else 999
    )


def disturb(server, wave, victims, mid_stream):
    seen = Counter()
    with ThreadPoolExecutor(len(wave)) as threads:
        answers = {
            kind: threads.submit(ask, server, body, 0.006, lambda k=kind: seen.update([k]))
            for kind, body in wave.items()
        }
        if mid_stream:
            streams = [kind for kind, body in wave.items() if body["stream"]]
            until(lambda: all(seen[kind] > 4 or answers[kind].done() for kind in streams))
        else:  # as soon as the first is admitted: others are queued or in prefill
            until(lambda: server.metric("baton:requests_in_flight"))
        for victim in victims:
            os.kill(victim["pid"], signal.SIGKILL)
        return {kind: answer.result() for kind, answer in answers.items()}


def run(server, waves, seed, report=lambda line: None):
    """Returns the number of kills, and the mid-stream hand-overs by kind of request."""
    rng, kills, handed_over = random.Random(seed), 0, Counter()
    for number in range(waves):
        wave = make_wave(rng, number)
        decode, postprocess = server.members(role="decode"), server.members("postprocess")
        # The first two waves leave no spare, so that every kind is certainly handed over.
        anyone = [rng.choice(server.members() + postprocess)]
        victims = (decode, postprocess)[number] if number < 2 else anyone
        mid_stream = number < 2 or rng.random() < 0.6
        stormy = disturb(server, wave, victims, mid_stream)
        pids = {victim["pid"] for victim in victims}
        until(
            lambda p=pids: p.isdisjoint(
                m["pid"] for m in server.members() + server.members("postprocess")
            )
        )
        server.wait_ready()
        server.wait_idle()
        kills += len(victims)
        for kind, body in wave.items():
            calm = ask(server, body | {"cache_salt": "calm"})  # salted: it shares no block
            assert stormy[kind] == calm, f"wave {number}: {kind} differs"
            resumed = re.search(rf"id={body['request_id']} .*resumed_at=\S*[1-9]", server.log)
            handed_over[kind] += bool(resumed)
        roles = ", ".join(victim.get("role", "postprocess") for victim in victims)
        report(
            f"wave {number}: killed {roles} {'mid-stream' if mid_stream else 'early'}; all equal"
        )
    missed = [kind for kind, body in wave.items() if body["stream"] and not handed_over[kind]]
    assert not missed, f"never handed over in mid-stream: {missed}"
    return kills, handed_over


def main():
    parser = argparse.ArgumentParser(prog="scripts/chaos", description=__doc__)
    parser.add_argument("--waves", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--model", help="one with SmolLM2's tokenizer; by default, a tiny one")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        model = options.model or write_llama(folder, tokenizer=True)
        with Server(model=model, num_prefill_workers=1, **POOL) as server:
            kills, handed_over = run(server, options.waves, options.seed, print)
    print(
        f"{options.waves * len(KINDS)} requests, {kills} kills, no difference, nothing left over."
    )
    print("Handed over in mid-stream:", dict(handed_over))


if __name__ == "__main__":
    sys.exit(main())
