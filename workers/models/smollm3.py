"""SmolLM 3: Llama with no rotary embedding on every fourth layer."""

from workers.models.llama import Llama
from workers.models.rope import Rope


class SmolLM3(Llama):
    defaults = Llama.defaults | {
        "max_position_embeddings": 32768,
        "num_key_value_heads": 4,
        "rope_theta": 2e6,
        "tie_word_embeddings": True,
    }

    def rotates(self, index: int) -> bool:
        interval = self.config.size("no_rope_layer_interval", 4)
        implied = [(i + 1) % interval for i in range(self.num_layers)]
        # Despite its name, the list holds 1 for a layer that has rope.
        return bool(self.config.per_layer("no_rope_layers", int, implied)[index])

    def slides(self, index: int) -> bool:
        return self.config.flag("use_sliding_window") and not self.rotates(index)

    def rope_of(self, index: int) -> Rope | None:
        return self.rope if self.rotates(index) else None
