"""How to make the tests' models very small, by transformers' model type."""

from typing import Any

# Each is used wherever a config has a field of that name.
SIZES = {
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 512,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 96,
    "shared_intermediate_size": 96,
    "num_experts": 8,
    "num_local_experts": 8,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "first_k_dense_replace": 1,
}

_WINDOWED = {"sliding_window": 40, "layer_types": ["sliding_attention", "full_attention"]}
_GEMMA = {**_WINDOWED, "query_pre_attn_scalar": 32}
_LATENT = {
    "kv_lora_rank": 48,
    "q_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 24,
    "num_key_value_heads": 4,
    "head_dim": 16,
    "n_group": 4,
    "topk_group": 2,
}
_DEEPSEEK_V3 = {**_LATENT, "topk_method": "noaux_tc", "scoring_func": "sigmoid"}
_DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_MAMBA2 = {"mamba_n_heads": 8, "mamba_d_head": 32, "mamba_d_state": 16, "mamba_chunk_size": 16}

# Some fields are in the published config.json and read by vLLM, though transformers has none such.
SETTINGS: dict[str, dict[str, Any]] = {
    "deepseek_v3": _DEEPSEEK_V3,
    "deepseek_v32": _DEEPSEEK_V3,
    "falcon_h1": {**_MAMBA2, "mamba_d_ssm": 256},
    "gemma2": {**_GEMMA, "attn_logit_softcapping": 5.0},
    "gemma3_text": _GEMMA,
    "gpt_oss": _WINDOWED,
    "granitemoehybrid": {
        **_MAMBA2,
        "layer_types": ["mamba", "attention"],
        "attention_multiplier": 0.2,
    },
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"], "conv_dim": 128, "block_dim": 128},
    "mamba2": {"num_heads": 8, "state_size": 16, "n_groups": 2, "chunk_size": 16},
    "mistral": {"sliding_window": 40},
    "qwen3_5_text": _DELTA_NET,
    "qwen3_next": _DELTA_NET,
}
