"""Published models at their full width, cut down to one round of their kinds of layer."""

import json
from pathlib import Path
from typing import Any, NamedTuple


class Shape(NamedTuple):
    architecture: str
    layers: int
    """Of the whole model."""
    has_experts: bool
    config: dict[str, Any]

    def save(self, folder: Path) -> None:
        common = {"dtype": "bfloat16", "max_position_embeddings": 4096, "pad_token_id": 0}
        config = {"architectures": [self.architecture], **common, **self.config}
        (folder / "config.json").write_text(json.dumps(config))


def _sizes(
    model_type: str, layers: int, width: int, inner: int, heads: int, kv_heads: int, vocabulary: int
) -> dict[str, Any]:
    return {
        "model_type": model_type,
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary,
    }


SHAPES = {
    "Llama-8B": Shape(
        "LlamaForCausalLM", 32, False, _sizes("llama", 2, 4096, 14336, 32, 8, 128256)
    ),
    "Gemma-3-4B": Shape(
        "Gemma3ForCausalLM",
        34,
        False,
        _sizes("gemma3_text", 6, 2560, 10240, 8, 4, 262208)
        | {"head_dim": 256, "sliding_window": 1024},
    ),
    "gpt-oss-20b": Shape(
        "GptOssForCausalLM",
        24,
        True,
        _sizes("gpt_oss", 2, 2880, 2880, 64, 8, 201088)
        | {"head_dim": 64, "num_local_experts": 32, "num_experts_per_tok": 4},
    ),
    "Qwen3-30B-A3B": Shape(
        "Qwen3MoeForCausalLM",
        48,
        True,
        _sizes("qwen3_moe", 2, 2048, 6144, 32, 4, 151936)
        | {"head_dim": 128, "moe_intermediate_size": 768, "norm_topk_prob": True}
        | {"num_experts": 128, "num_experts_per_tok": 8},
    ),
    "Qwen3.5-35B-A3B": Shape(
        "Qwen3_5MoeForCausalLM",
        40,
        True,
        _sizes("qwen3_5_moe_text", 4, 2048, 512, 16, 2, 248320)
        | {"head_dim": 256, "linear_num_key_heads": 16, "linear_num_value_heads": 32}
        | {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
        | {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}
        | {"num_experts": 256, "num_experts_per_tok": 8},
    ),
    "Granite-4-H-Tiny": Shape(
        "GraniteMoeHybridForCausalLM",
        40,
        True,
        _sizes("granitemoehybrid", 10, 1536, 512, 12, 4, 100352)
        | {"layer_types": ["mamba"] * 5 + ["attention"] + ["mamba"] * 4}
        | {"mamba_n_heads": 48, "mamba_d_head": 64, "mamba_d_state": 128, "mamba_n_groups": 1}
        | {"num_local_experts": 64, "num_experts_per_tok": 6, "shared_intermediate_size": 1024}
        | {"position_embedding_type": "nope", "tie_word_embeddings": True}
        | {"embedding_multiplier": 12, "residual_multiplier": 0.22, "logits_scaling": 6},
    ),
    "DeepSeek-V2-Lite": Shape(
        "DeepseekV2ForCausalLM",
        27,
        True,
        _sizes("deepseek_v2", 2, 2048, 10944, 16, 16, 102400)
        | {"q_lora_rank": None, "kv_lora_rank": 512, "v_head_dim": 128}
        | {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "first_k_dense_replace": 0}
        | {"n_routed_experts": 64, "n_shared_experts": 2, "moe_intermediate_size": 1408}
        | {"num_experts_per_tok": 6, "n_group": 1, "topk_group": 1},
    ),
}
