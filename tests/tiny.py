"""Tiny random models for tests, written without `transformers`, and batches to run them on."""

import json
import shutil
from itertools import accumulate, pairwise
from pathlib import Path

import torch
from safetensors.torch import save_file

from protocol.checkpoint import locate
from protocol.settings import ModelSettings
from workers.backends.interface import Batch
from workers.runner import Runner

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
# No size is a multiple of a tile.
LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 301,
    "hidden_size": 72,
    "intermediate_size": 104,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 24,
    "max_position_embeddings": 512,
    "tie_word_embeddings": True,
    "eos_token_id": 2,
}


def tiny_settings(model="tiny", **settings):
    small = {"device": "cpu", "threads_per_worker": 1, "kv_cache_memory_bytes": 2**23}
    return ModelSettings(model=str(model), **small | settings)


def tiny_runner(config=None, **settings):
    """A runner on random weights, with no files. `config` overrides keys of LLAMA."""
    return Runner.random(tiny_settings(**settings), LLAMA | (config or {}))


def write_llama(folder, *, tokenizer=False, seed=0, dtype=torch.bfloat16, **overrides):
    """Write a checkpoint. With `tokenizer`, it has SmolLM2's vocabulary, template and context."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    config = dict(LLAMA)
    if tokenizer:
        config |= {"vocab_size": 49152, "max_position_embeddings": 8192}
        for name in ("tokenizer.json", "tokenizer_config.json", "generation_config.json"):
            shutil.copyfile(locate(SMOLLM2) / name, folder / name)
    config |= overrides
    width, inner = config["hidden_size"], config["intermediate_size"]
    q, kv = (config["head_dim"] * config[f"num_{n}_heads"] for n in ("attention", "key_value"))
    layer = {
        "input_layernorm": (width,),
        "self_attn.q_proj": (q, width),
        "self_attn.k_proj": (kv, width),
        "self_attn.v_proj": (kv, width),
        "self_attn.o_proj": (width, q),
        "post_attention_layernorm": (width,),
        "mlp.gate_proj": (inner, width),
        "mlp.up_proj": (inner, width),
        "mlp.down_proj": (width, inner),
    }
    shapes = {"model.embed_tokens": (config["vocab_size"], width), "model.norm": (width,)}
    if not config["tie_word_embeddings"]:
        shapes["lm_head"] = shapes["model.embed_tokens"]
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    generator = torch.Generator().manual_seed(seed)
    tensors = {}
    for name, shape in shapes.items():
        noise = torch.randn(shape, generator=generator)
        values = 1 + noise / 10 if len(shape) == 1 else 2 * noise / shape[1] ** 0.5
        tensors[f"{name}.weight"] = values.to(dtype)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def make_batch(backend, sequences):
    """A step from (this step's token ids, how many came before, block table) of each sequence."""
    size = backend.block_size
    ids, positions, slots = [], [], []
    for tokens, start, table in sequences:
        span = range(start, start + len(tokens))
        ids += tokens
        positions += span
        slots += [table[at // size] * size + at % size for at in span]
    counts = [len(tokens) for tokens, _, _ in sequences]
    lengths = [start + len(tokens) for tokens, start, _ in sequences]
    width = max(len(table) for _, _, table in sequences)
    tables = [[*table, *[0] * (width - len(table))] for _, _, table in sequences]
    columns = (ids, positions, slots, [0, *accumulate(counts)], lengths, tables)
    tensors = [torch.tensor(column, dtype=torch.int32, device=backend.device) for column in columns]
    return Batch(*tensors, max(counts), max(lengths))


def run_chunks(runner, tokens, chunks=()):
    """Logits for every token of one sequence, fed in chunks of these sizes and then the rest."""
    table = range(-(-len(tokens) // runner.backend.block_size))[::-1]
    cuts = sorted({0, *accumulate(chunks), len(tokens)})
    steps = ([(tokens[a:b], a, table)] for a, b in pairwise(cuts))
    return torch.cat([runner.logits(runner.forward(make_batch(runner.backend, s))) for s in steps])
