"""What published config.json files have, and transformers' defaults do not, at a small size."""

from transformers import Gemma4UnifiedVisionConfig


def _rope(kind, theta, **more):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": theta, **more}}


def _yarn(theta, factor, original, **more):
    rope = _rope("yarn", theta, factor=factor, original_max_position_embeddings=original, **more)
    return rope | {"max_position_embeddings": int(factor * original)}


def _sections(*sizes, **more):
    return _rope("default", 10000.0, mrope_section=list(sizes), **more)


_LLAMA3 = {"max_position_embeddings": 1024} | _rope(
    "llama3",
    500000.0,
    factor=8.0,
    low_freq_factor=1.0,
    high_freq_factor=4.0,
    original_max_position_embeddings=128,
)
_GROUPED = {"num_key_value_heads": 2}
_DEEPSEEK = _yarn(10000.0, 40.0, 64, beta_fast=32.0, beta_slow=1.0, mscale=1.0, mscale_all_dim=1.0)
_SIGMOID = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
_MAMBA2 = {"mamba_n_heads": 16, "mamba_d_head": 64}
_GRANITE = {"residual_multiplier": 0.22, "attention_multiplier": 0.05, "embedding_multiplier": 12.0}
_SHARED_KEYS = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
}
_DEBERTA = {
    "relative_attention": True,
    "position_biased_input": False,
    "pos_att_type": ["p2c", "c2p"],
}
_QWEN3_VL_TEXT = _sections(24, 20, 20, mrope_interleaved=True)
_QWEN3_5_TEXT = _sections(11, 11, 10, mrope_interleaved=True, partial_rotary_factor=0.25)
_QWEN3_VISION = {"depth": 3, "deepstack_visual_indexes": [0, 1], "num_position_embeddings": 64}
_GLM_TEXT = _sections(8, 12, 12, partial_rotary_factor=0.5)

_OWN_HEAD = {"text_config": {"tie_word_embeddings": False}}
_ONE_GROUP = {"n_group": 1, "topk_group": 1}
_ROBERTA = {"max_position_embeddings": 514, "type_vocab_size": 1}
_MOLMO = {"adapter_config": {"vision_feature_layer": [1, 0]}}
_SPARSE = {"hidden_size": 512}
_QWEN4 = {
    "output_gate_type": "sigmoid",
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 256,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
}

PUBLISHED = {
    "afmoe": _ONE_GROUP | {"score_func": "sigmoid", "route_norm": True},
    "audioflamingo3": _OWN_HEAD,
    "camembert": _ROBERTA,
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1},
    "electra": {"embedding_size": 256},
    "falcon": {"ffn_hidden_size": None},
    "gemma4_unified": {"vision_config": Gemma4UnifiedVisionConfig()},
    "gemma4_vision": {"default_output_length": 70},
    "glm4_moe_lite": _SIGMOID | {"first_k_dense_replace": 1},
    "glm_moe_dsa": _SPARSE,
    "glm_ocr_text": _sections(16, 24, 24, partial_rotary_factor=1.0) | {"hidden_size": 512},
    "glm5_next_text": _SIGMOID | {"mhc": True, "mla_use_nope": True},
    "hy_v3": {"expert_hidden_dim": 64, "first_k_dense_replace": 1}
    | {"qk_norm": True, "route_norm": True},
    "kimi_linear": {"mla_use_nope": True},
    "longcat_flash": {"mla_scale_q_lora": True, "mla_scale_kv_lora": True}
    | {"zero_expert_type": "identity", "zero_expert_num": 4},
    "minicpm_ocr": {"text_config": {"tie_word_embeddings": True}},
    "molmo2": _MOLMO,
    "molmo3": _MOLMO,
    "muse_glimmer": {"out_hidden_size": 768},
    "nomic_bert": {
        **dict.fromkeys(("mlp_fc1_bias", "mlp_fc2_bias", "qkv_proj_bias"), False),
        "activation_function": "swiglu",
        "layer_norm_epsilon": 1e-12,
        "rotary_emb_scale_base": None,
        "rotary_emb_interleaved": False,
        "rotary_emb_fraction": 1.0,
        "n_inner": 192,
        "n_embd": 256,
        "n_layer": 2,
    },
    "qianfan_ocr": {"tie_word_embeddings": True, "text_config": {"tie_word_embeddings": True}},
    "qwen2_audio": _OWN_HEAD,
    "qwen3_asr_encoder": {"conv_chunksize": 500},
    "qwen3_omni_moe_vision_encoder": _QWEN3_VISION
    | {"image_size": 128, "apply_vit_abs_pos_embed": True},
    "qwen4_exp_text": _QWEN4,
    "qwen4_moe_text": _QWEN4,
    "step3p5": {"sliding_window": 40},
    "moss_transcribe_diarize_audio": {"scale_embedding": False},
    "cohere": {"logit_scale": 0.5},
    "cohere2": {"logit_scale": 0.5},
    # transformers' vision model ignores this key, and vLLM's does not.
    "cohere2_vision": {"text_config": {"logit_scale": 1.0}},
    "deberta": _DEBERTA | {"max_relative_positions": 100},
    "deberta-v2": _DEBERTA
    | {"position_buckets": 32, "share_att_key": True, "norm_rel_ebd": "layer_norm"},
    "deepseek_v2": _DEEPSEEK
    | {"q_lora_rank": None, "n_group": 1, "topk_group": 1}
    | {"num_experts_per_tok": 2, "first_k_dense_replace": 1},
    "deepseek_v3": _DEEPSEEK | _SIGMOID,
    "deepseek_v32": _SIGMOID | _SPARSE,
    "falcon_h1": _MAMBA2 | {"mamba_d_ssm": 1024},
    "falcon_mamba": {"intermediate_size": 256},
    "gemma2": {"attn_logit_softcapping": 5.0},
    "gemma3n_text": _SHARED_KEYS
    | {"intermediate_size": [192] * 4, "activation_sparsity_pattern": [0.95, 0.95, 0.0, 0.0]},
    "gemma4_text": _SHARED_KEYS | {"final_logit_softcapping": 30.0, "use_double_wide_mlp": True},
    "glm4_moe": {"head_dim": 128, "use_qk_norm": True},
    "glm4v_moe_text": _GLM_TEXT | {"head_dim": 128, "use_qk_norm": False},
    "glm4v_text": _GLM_TEXT | {"attention_bias": True},
    "granite": _GRANITE,
    "granite4_vision": {"deepstack_layer_map": [[-1, 0]], "downsample_rate": "1/2"},
    "granitemoe": _GRANITE,
    "granitemoehybrid": _MAMBA2
    | _GRANITE
    | {"layer_types": ["mamba", "attention"], "position_embedding_type": "nope"},
    "granitemoeshared": _GRANITE | {"shared_intermediate_size": 96},
    "hunyuan_vl_text": _sections(16, 16, 16, 16),
    "jamba": {"num_hidden_layers": 3, "attn_layer_period": 3, "attn_layer_offset": 1},
    "lfm2": {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]}
    | dict.fromkeys(("conv_dim", "block_dim"), 320),
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "llama": _LLAMA3 | _GROUPED,
    "mamba": {"intermediate_size": 256},
    "mamba2": {"hidden_size": 128, "num_heads": 4, "head_dim": 64, "n_groups": 2},
    "minimax_m2": {"rotary_dim": 128, "scoring_func": "sigmoid", "use_routing_bias": True},
    "nemotron_h": {"mamba_num_heads": 8, "n_groups": 2},
    "opt": {"word_embed_proj_dim": 128},
    "phi3": {"partial_rotary_factor": 0.75, "tie_word_embeddings": True} | _GROUPED,
    "phimoe": {"attention_bias": True, "lm_head_bias": True},
    "qwen2": {"tie_word_embeddings": True} | _GROUPED,
    "qwen2_5_vl_text": _sections(16, 24, 24),
    "qwen2_5_vl_vision": {"fullatt_block_indexes": [1], "window_size": 56},
    "qwen2_vl_text": _sections(16, 24, 24),
    "qwen2_vl_vision": {"hidden_size": 512},
    "qwen3": {"hidden_size": 192, "tie_word_embeddings": True} | _GROUPED,
    "qwen3_5_moe_text": _QWEN3_5_TEXT,
    "qwen3_5_text": _QWEN3_5_TEXT,
    "qwen3_moe": {"head_dim": 128, "norm_topk_prob": True},
    "qwen3_vl_moe_text": _QWEN3_VL_TEXT
    | {"norm_topk_prob": True, "num_experts": 8, "tie_word_embeddings": False},
    "qwen3_vl_moe_vision": _QWEN3_VISION,
    "qwen3_vl_text": _QWEN3_VL_TEXT,
    "qwen3_vl_vision": _QWEN3_VISION,
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
}
"""By model type."""

_GEMMA4_EXPERTS = {
    "enable_moe_block": True,
    "num_experts": 8,
    "top_k_experts": 2,
    "moe_intermediate_size": 64,
    "num_kv_shared_layers": 0,
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
}
VARIANTS = {
    "DebertaV2Model:xlarge": {"conv_kernel_size": 3, "conv_act": "gelu", "share_att_key": False},
    "FalconForCausalLM:alibi": {"alibi": True, "multi_query": False, "parallel_attn": False},
    "Gemma4ForCausalLM:experts": _GEMMA4_EXPERTS,
    "Gemma4ForConditionalGeneration:experts": {
        "text_config": _GEMMA4_EXPERTS | {"use_bidirectional_attention": "vision"}
    },
    "Qwen3ForCausalLM:yarn": _yarn(1000000.0, 4.0, 128),
}
"""A second published form of an architecture."""

# vLLM's own definitions give Cohere's window one token more than transformers does.
VLLM_OVERRIDES = {
    "Cohere2ForCausalLM": {"sliding_window": 39},
    "Cohere2MoeForCausalLM": {"sliding_window": 39},
    "Cohere2VisionForConditionalGeneration": {"text_config": {"sliding_window": 39}},
}

UNIT_EMBEDDINGS = ("dory",)
"""Training keeps the rows of their embeddings at length 1, and vLLM relies on that."""
