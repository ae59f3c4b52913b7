"""Mistral: Llama with a sliding window on every layer, where the config sets one."""

from workers.models.llama import Llama


class Mistral(Llama):
    defaults = Llama.defaults | {
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    }

    def slides(self, index: int) -> bool:
        return self.config.size("sliding_window", None) is not None
