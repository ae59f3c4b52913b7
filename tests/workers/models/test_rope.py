import pytest
import torch
from transformers import LlamaConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from tests.tiny import run_chunks, tiny_runner
from tests.workers.models.families import TOKENS, load
from workers.models.config import Config
from workers.models.rope import Rope

YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 512}
LONGROPE = YARN | {"rope_type": "longrope", "short_factor": [1.1] * 32, "long_factor": [3.0] * 32}


def rope(stated):
    return Rope(Config({"rope_theta": 1e4, "max_position_embeddings": 4096}), stated, 64)


@pytest.mark.parametrize("length", [512, 513])
@pytest.mark.parametrize(
    "stated",
    [
        YARN | {"beta_fast": 16.0, "beta_slow": 2.0},
        YARN | {"attention_factor": 0.9},
        YARN | {"mscale": 1.0, "mscale_all_dim": 0.7},
        YARN | {"partial_rotary_factor": 0.5},
        LONGROPE,
        LONGROPE | {"factor": 2.0},
        LONGROPE | {"attention_factor": 1.3},
    ],
)
def test_each_option_acts_as_in_transformers(stated, length):
    theirs = LlamaConfig(head_dim=64, max_position_embeddings=4096, rope_parameters=dict(stated))
    expected = ROPE_INIT_FUNCTIONS[stated["rope_type"]](theirs, seq_len=length)
    torch.testing.assert_close(rope(stated).scaled(length), expected, atol=0, rtol=1e-6)


def test_a_row_does_not_depend_on_the_length_of_the_table():
    assert torch.equal(rope(YARN).table(4096)[:777], rope(YARN).table(777))


def test_longrope_is_chosen_once_from_max_model_len(family):
    folder, expected = family("phi3")
    short, long = (load(folder, max_model_len=length) for length in (32, 33))
    assert short.fingerprint != long.fingerprint
    for runner, agrees in ((long, True), (short, False)):
        logprobs = run_chunks(runner, TOKENS[:20]).log_softmax(-1)
        assert torch.allclose(logprobs, expected[:20], atol=2e-4) == agrees


def test_other_ropes_keep_their_fingerprint_at_any_length():
    short, long = (tiny_runner(backend="reference", max_model_len=length) for length in (32, 500))
    assert short.fingerprint == long.fingerprint
