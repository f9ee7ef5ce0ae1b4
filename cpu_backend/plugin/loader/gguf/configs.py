"""What each family's config.json says, beyond the keys that families.py lists for it."""

from typing import Any

from cpu_backend.plugin.loader.gguf import rope
from cpu_backend.plugin.loader.gguf.reader import Model

Config = dict[str, Any]

_SIGMOID = 2
# The files do not say that the two models of 27B scale their queries otherwise. llama.cpp, too,
# knows them by their depth.
_GEMMA_27B_LAYERS = {"gemma2": 46, "gemma3": 62}


def common(model: Model) -> Config:
    """A list has a value for each layer. This takes the first that is not 0."""
    heads, hidden = model.get(".attention.head_count"), model.get(".embedding_length")
    vocabulary = model.tensors["token_embd.weight"].shape[0]
    layers = model.get(".block_count") - model.get(".nextn_predict_layers", 0)
    present = {name.split(".")[1] for name in model.tensors if name.startswith("blk.")}
    for layer in range(layers):
        if str(layer) not in present:
            raise ValueError(f"it lacks block {layer}")
    return {
        "vocab_size": vocabulary,
        "hidden_size": hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "intermediate_size": _first(model.get(".feed_forward_length", 0)),
        "max_position_embeddings": model.get(".context_length"),
    }


def decoder(model: Model, config: Config) -> Config:
    heads = config["num_attention_heads"]
    size = model.get(".attention.key_length", config["hidden_size"] // heads)
    return {
        "num_key_value_heads": _first(model.get(".attention.head_count_kv", heads)),
        "head_dim": size,
        "tie_word_embeddings": "output.weight" not in model.tensors,
        "attention_bias": model.has("attn_output.bias"),
        "rope_parameters": rope.parameters(model, size),
    }


def llama(model: Model, config: Config) -> Config:
    if model.get(".expert_count", 0):
        return _named("mixtral", "MixtralForCausalLM")
    return {"mlp_bias": model.has("ffn_down.bias")}


def mistral3(model: Model, config: Config) -> Config:
    parameters = config["rope_parameters"] | _yarn_scales(model, 1)
    if not (beta := model.get(".attention.temperature_scale", 0)):
        return _named("llama", "LlamaForCausalLM") | {"rope_parameters": parameters}
    return {"rope_parameters": parameters | {"llama_4_scaling_beta": beta}}


def qwen_moe(model: Model, config: Config) -> Config:
    """Early files do not state the experts' sizes."""
    sizes = {
        "moe_intermediate_size": "ffn_down_exps",
        "shared_expert_intermediate_size": "ffn_down_shexp",
    }
    found = {key: model.tensors.get(f"blk.0.{name}.weight") for key, name in sizes.items()}
    return {key: tensor.shape[-1] for key, tensor in found.items() if tensor}


def qwen35(model: Model, config: Config) -> Config:
    """Text has the same position on all axes, so its rotary embedding is the plain one."""
    layers = range(config["num_hidden_layers"])
    is_linear = (f"blk.{layer}.ssm_out.weight" in model.tensors for layer in layers)
    return {
        "layer_types": ["linear_attention" if each else "full_attention" for each in is_linear],
        "linear_value_head_dim": model.get(".ssm.inner_size") // config["linear_num_value_heads"],
        "rope_parameters": {"partial_rotary_factor": 1.0} | config["rope_parameters"],
    }


def gemma2(model: Model, config: Config) -> Config:
    is_27b = config["num_hidden_layers"] == _GEMMA_27B_LAYERS[model.architecture]
    share = config["hidden_size"] // config["num_attention_heads"]
    return {"query_pre_attn_scalar": share if is_27b else config["head_dim"]}


def gemma3(model: Model, config: Config) -> Config:
    window = model.get(".attention.sliding_window", 0)
    pattern = model.get(".attention.sliding_window_pattern", 6 if window else 1)
    if isinstance(pattern, int):
        pattern = [(layer + 1) % pattern for layer in range(config["num_hidden_layers"])]
    sliding = {"rope_type": "default", "rope_theta": model.get(".rope.freq_base_swa", 1e4)}
    return {
        "sliding_window": window or config["max_position_embeddings"],
        "layer_types": ["sliding_attention" if each else "full_attention" for each in pattern],
        "rope_parameters": {
            "full_attention": config["rope_parameters"],
            "sliding_attention": sliding,
        },
        "final_logit_softcapping": model.get(".final_logit_softcapping", 0) or None,
    }


def gemma4(model: Model, config: Config) -> Config:
    """The general keys describe the layers with full attention."""
    full = config["layer_types"].index("full_attention")
    sliding = config["layer_types"].index("sliding_attention")
    heads, widths = model.get(".attention.head_count_kv"), model.get(".feed_forward_length")
    heads = heads if isinstance(heads, list) else [heads] * config["num_hidden_layers"]
    size = model.get(".attention.key_length_swa")
    if model.get(".rope.dimension_count_swa", size) != size:
        raise ValueError("its sliding layers rotate only a part of each head")
    return {
        "head_dim": size,
        "global_head_dim": config["head_dim"],
        "num_key_value_heads": heads[sliding],
        "num_global_key_value_heads": heads[full],
        "attention_k_eq_v": f"blk.{full}.attn_v.weight" not in model.tensors,
        "use_double_wide_mlp": isinstance(widths, list) and len(set(widths)) > 1,
        "enable_moe_block": model.has("ffn_down_exps.weight"),
        "vocab_size_per_layer_input": config["vocab_size"],
    }


def granite(model: Model, config: Config) -> Config:
    return {
        "attention_multiplier": model.get(".attention.scale", 0) or config["head_dim"] ** -0.5,
        "mlp_bias": model.has("ffn_down.bias"),
    }


def granite_moe(model: Model, config: Config) -> Config:
    is_shared = model.has("ffn_down_shexp.weight")
    return _named("granitemoeshared", "GraniteMoeSharedForCausalLM") if is_shared else {}


def granite_hybrid(model: Model, config: Config) -> Config:
    heads, inner = model.get(".attention.head_count_kv"), model.get(".ssm.inner_size")
    shared = next(
        each
        for name, each in model.tensors.items()
        if name.endswith(("ffn_down_shexp.weight", "ffn_down.weight"))
    )
    return {
        "layer_types": ["attention" if each else "mamba" for each in heads],
        "mamba_expand": inner // config["hidden_size"],
        "mamba_d_head": inner // config["mamba_n_heads"],
        "mamba_conv_bias": model.has("ssm_conv1d.bias"),
        "mamba_proj_bias": model.has("ssm_in.bias"),
        "num_local_experts": model.get(".expert_count", 0),
        "shared_intermediate_size": shared.shape[-1],
        "position_embedding_type": "rope" if model.get(".rope.scaling.finetuned", True) else "nope",
    }


def gpt_oss(model: Model, config: Config) -> Config:
    """The first files did not state these, and vLLM's definition has no defaults for them."""
    usual = {"truncate": False, "beta_fast": 32.0, "beta_slow": 1.0}
    is_yarn = config["rope_parameters"]["rope_type"] == "yarn"
    return {"rope_parameters": usual | config["rope_parameters"]} if is_yarn else {}


def deepseek(model: Model, config: Config) -> Config:
    """A file may describe attention in the latent space, with the heads' own sizes beside it."""
    rotated, has_bias = model.get(".rope.dimension_count"), model.has("exp_probs_b.bias")
    gate = model.get(".expert_gating_func", 0) or (_SIGMOID if has_bias else 1)
    groups = model.get(".expert_group_count", 0) or 1
    method = "noaux_tc" if has_bias else "group_limited_greedy" if groups > 1 else "greedy"
    return (_named("deepseek_v3", "DeepseekV3ForCausalLM") if has_bias else {}) | {
        "num_key_value_heads": config["num_attention_heads"],
        "head_dim": rotated,
        "qk_rope_head_dim": rotated,
        "qk_nope_head_dim": model.get(".attention.key_length_mla", config["head_dim"]) - rotated,
        "v_head_dim": model.get(
            ".attention.value_length_mla", model.get(".attention.value_length")
        ),
        "q_lora_rank": model.get(".attention.q_lora_rank", 0) or None,
        "scoring_func": {1: "softmax", _SIGMOID: "sigmoid"}[gate],
        "topk_method": method,
        "n_group": groups,
        "topk_group": model.get(".expert_group_used_count", 0) or 1,
        "rope_parameters": rope.parameters(model, rotated) | _yarn_scales(model, 10),
    }


def phi2(model: Model, config: Config) -> Config:
    return {"rope_parameters": {"partial_rotary_factor": 1.0} | config["rope_parameters"]}


def phi3(model: Model, config: Config) -> Config:
    original = model.get(".rope.scaling.original_context_length", config["max_position_embeddings"])
    window = model.get(".attention.sliding_window", 0) or None
    return {"original_max_position_embeddings": original, "sliding_window": window}


def bert(model: Model, config: Config) -> Config:
    return {"type_vocab_size": model.tensors["token_types.weight"].rows, "dtype": "float32"}


def nomic_bert(model: Model, config: Config) -> Config:
    sizes = {
        "n_embd": "hidden_size",
        "n_inner": "intermediate_size",
        "n_layer": "num_hidden_layers",
    }
    return {key: config[name] for key, name in sizes.items()} | {
        **dict.fromkeys(("mlp_fc1_bias", "mlp_fc2_bias", "qkv_proj_bias"), False),
        "activation_function": "swiglu",
        "head_dim": (size := config["hidden_size"] // config["num_attention_heads"]),
        "layer_norm_epsilon": config["layer_norm_eps"],
        "pad_token_id": 0,
        "rotary_emb_scale_base": None,
        "rotary_emb_interleaved": False,
        "rope_parameters": rope.parameters(model, size),
    }


def _yarn_scales(model: Model, factor: float) -> Config:
    if (stated := model.get(".rope.scaling.yarn_log_multiplier", None)) is None:
        return {}
    return dict.fromkeys(("mscale", "mscale_all_dim"), round(stated * factor, 6))


def _named(model_type: str, architecture: str) -> Config:
    return {"model_type": model_type, "architectures": [architecture]}


def _first(value: int | list[int]) -> int:
    return next(filter(None, value), 0) if isinstance(value, list) else value
