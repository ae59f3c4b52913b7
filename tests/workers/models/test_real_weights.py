"""Published checkpoints against `transformers` in float32. BATON_LARGE_MODELS=1 adds big ones."""

import os
from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM

from protocol.checkpoint import locate
from tests.tiny import SMOLLM2, run_chunks
from tests.workers.models.families import load

large = pytest.mark.skipif(
    not os.getenv("BATON_LARGE_MODELS"), reason="BATON_LARGE_MODELS is unset"
)
MEDIUM = "HuggingFaceTB/SmolLM2-360M-Instruct"
LENGTH = 1024


def story(name):
    folder = locate(name, weights=True)
    text = Path(__file__).with_name("story.txt").read_text()
    tokens = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids[:LENGTH]
    assert len(tokens) == LENGTH
    return folder, tokens


def logprobs_of(tokens, logits):
    return logits.log_softmax(-1)[range(LENGTH - 1), tokens[1:]]


def scored(folder, tokens, **settings):
    runner = load(folder, "cpu", kv_cache_memory_bytes=2**29, max_model_len=LENGTH, **settings)
    return logprobs_of(tokens, run_chunks(runner, tokens, [600, 416] + [1] * 7))


@pytest.mark.parametrize(
    "name",
    [
        SMOLLM2,
        "openai-community/gpt2",
        pytest.param(MEDIUM, marks=large),
        pytest.param("HuggingFaceTB/SmolLM2-1.7B-Instruct", marks=large),
    ],
)
@torch.no_grad()
def test_logprobs_of_a_long_text_agree(name):
    folder, tokens = story(name)
    ours = scored(folder, tokens)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    difference = (ours - logprobs_of(tokens, model(torch.tensor([tokens])).logits[0])).abs()
    print(f"{name}: mean {difference.mean():.6f}, largest {difference.max():.6f}")
    assert difference.mean() <= 0.02


@large
def test_int8_costs_little_perplexity():
    folder, tokens = story(MEDIUM)
    full, small = (
        scored(folder, tokens, quantization=q).mean().neg().exp() for q in (None, "int8")
    )
    print(f"{MEDIUM}: perplexity {full:.3f}, in int8 {small:.3f}")
    assert small != full and small < 1.01 * full
