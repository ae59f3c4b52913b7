"""The table of architectures. It imports no torch, so a launcher can refuse before a download."""

from typing import Any

from protocol.errors import StartupError, shown

ARCHITECTURES = {
    "Gemma3ForCausalLM": "workers.models.gemma3:Gemma3",
    "Gemma3ForConditionalGeneration": "workers.models.gemma3:Gemma3",
    "GPT2LMHeadModel": "workers.models.gpt2:Gpt2",
    "GptOssForCausalLM": "workers.models.gpt_oss:GptOss",
    "LlamaForCausalLM": "workers.models.llama:Llama",
    "MistralForCausalLM": "workers.models.mistral:Mistral",
    "Phi3ForCausalLM": "workers.models.phi3:Phi3",
    "Qwen2ForCausalLM": "workers.models.qwen:Qwen2",
    "Qwen3ForCausalLM": "workers.models.qwen:Qwen3",
    "Qwen3MoeForCausalLM": "workers.models.qwen:Qwen3Moe",
    "SmolLM3ForCausalLM": "workers.models.smollm3:SmolLM3",
}
QUANTIZED = {("GptOssForCausalLM", "mxfp4")}


def check_architecture(config: dict[str, Any]) -> str:
    """The `module:Class` that serves a `config.json`, or a StartupError that says why none does."""
    names = config.get("architectures")
    served = f"Baton serves {', '.join(ARCHITECTURES)}."
    if not isinstance(names, list) or not names:
        raise StartupError(f"The model has no config.json that lists `architectures`. {served}")
    name = str(names[0])
    if name not in ARCHITECTURES:
        raise StartupError(f"The architecture {shown(name)} is not supported. {served}")
    # MLX spells it `quantization`, and names no method.
    if quantization := config.get("quantization_config") or config.get("quantization"):
        method = quantization.get("quant_method") if isinstance(quantization, dict) else None
        if (name, method) not in QUANTIZED:
            raise StartupError(
                f"The checkpoint is quantized as {shown(method or quantization)}, which Baton does "
                "not read. Serve the unquantized one; on a CPU, `quantization: int8` shrinks it."
            )
    return ARCHITECTURES[name]
