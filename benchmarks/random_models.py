"""Checkpoints with random weights, for shapes that no small published model has."""

from pathlib import Path

from benchmarks.workspace import SMALL_MODEL, cached, making, say

_VOCABULARY = {"vocab_size": 49152, "bos_token_id": 1, "eos_token_id": 2}  # SmolLM2's.
SHAPES: dict[str, tuple[str, dict[str, object]]] = {
    # Three layers of Llama 3.1 8B.
    "wide": (
        "llama",
        {
            "hidden_size": 4096,
            "intermediate_size": 14336,
            "num_hidden_layers": 3,
            "num_attention_heads": 32,
            "num_key_value_heads": 8,
        },
    ),
    "hybrid": (
        "qwen3_5_text",
        {
            "hidden_size": 1024,
            "intermediate_size": 3584,
            "num_hidden_layers": 8,
            "num_attention_heads": 8,
            "num_key_value_heads": 2,
            "head_dim": 256,
            "linear_num_key_heads": 16,
            "linear_num_value_heads": 16,
            "linear_key_head_dim": 128,
            "linear_value_head_dim": 128,
        },
    ),
    # The attention of Qwen3-30B-A3B, and little else.
    "grouped-heads": (
        "llama",
        {
            "vocab_size": 4096,
            "hidden_size": 512,
            "intermediate_size": 512,
            "num_hidden_layers": 2,
            "num_attention_heads": 32,
            "num_key_value_heads": 4,
            "head_dim": 128,
            "max_position_embeddings": 32768,
        },
    ),
    # The layers of Qwen3-30B-A3B, but fewer of them and of their experts: 2.7 GB. A small
    # vocabulary leaves the experts most of the traffic.
    "qwen3-moe": (
        "qwen3_moe",
        {
            "vocab_size": 4096,
            "hidden_size": 2048,
            "moe_intermediate_size": 768,
            "num_attention_heads": 32,
            "num_key_value_heads": 4,
            "head_dim": 128,
            "num_hidden_layers": 4,
            "num_experts": 64,
            "num_experts_per_tok": 8,
        },
    ),
}


def random_model(name: str) -> Path:
    """Makes it on first use, in bfloat16 and with SmolLM2's tokenizer."""
    target = cached(f"random-{name}", "checkpoint")
    if not target.exists():
        import torch
        from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

        say(f"Making {target}")
        model_type, sizes = SHAPES[name]
        settings = {**_VOCABULARY, "max_position_embeddings": 2048, **sizes}
        config = AutoConfig.for_model(model_type, **settings)
        with making(target) as scratch:
            AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(scratch)
            AutoTokenizer.from_pretrained(SMALL_MODEL).save_pretrained(scratch)
    return target
