"""The whole server on a real GPU."""

import random

import pytest
import torch

from tests import chaos
from tests.server import Server


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_every_feature_answers_alike_alone_and_in_a_crowd_whose_worker_dies(tiny):
    plugins = chaos.POOL["logits_processors"]
    with Server(model=tiny, logits_processors=plugins, gpu_memory_utilization=0.1) as server:
        assert "cuda" in server.log
        wave = chaos.make_wave(random.Random(0), 0)
        calm = {kind: chaos.ask(server, body) for kind, body in wave.items()}
        assert chaos.disturb(server, wave, server.members(), mid_stream=True) == calm
        assert server.metric("baton:hand_overs_total")
