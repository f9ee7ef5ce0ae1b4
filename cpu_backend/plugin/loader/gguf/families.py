"""How each of GGUF's architectures differs from Llama, by its `general.architecture`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from cpu_backend.errors import Refusal
from cpu_backend.plugin.loader.gguf import configs, undo
from cpu_backend.plugin.loader.gguf.configs import Config
from cpu_backend.plugin.loader.gguf.reader import Model
from cpu_backend.plugin.loader.gguf.undo import Step


@dataclass(frozen=True)
class Family:
    model_type: str
    architecture: str
    keys: Mapping[str, str]
    """The key in config.json for a key of the architecture. One that the file lacks is left out."""
    names: Mapping[str, str]
    """A tensor's name in the checkpoint, by its name in the file with or without the ending.

    `{e}` stands for an expert's number.
    """
    derive: tuple[Callable[[Model, Config], Config], ...] = ()
    undo: tuple[Step, ...] = ()
    defaults: Mapping[str, Any] = field(default_factory=dict)
    evident: tuple[str, ...] = ()
    """Keys that say only what the tensors show."""
    block: str = "model.layers.{n}."
    is_causal: bool = True

    def name_of(self, name: str, layer: int | None) -> str | None:
        stem, _, ending = name.rpartition(".")
        if name in self.names:
            own = self.names[name]
        elif stem in self.names and ending in ("weight", "bias"):
            own = f"{self.names[stem]}.{ending}"
        else:
            return None
        return own if layer is None else self.block.format(n=layer) + own

    def extended(self, model_type: str, architecture: str, **more: Any) -> "Family":
        """Adds to each table and list."""
        own = {name: getattr(self, name) for name in more}
        joined = {n: own[n] + v if isinstance(v, tuple) else own[n] | v for n, v in more.items()}
        return replace(self, model_type=model_type, architecture=architecture, **joined)


def _mlp(kind: str, path: str) -> dict[str, str]:
    return {f"ffn_{part}{kind}": f"{path}.{part}_proj" for part in ("gate", "up", "down")}


_TABLES = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_ATTENTION = {
    "attn_norm": "input_layernorm",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
}
_HEAD_NORMS = {"attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm"}
_EXPERTS = {"ffn_gate_inp": "mlp.gate", **_mlp("_exps", "mlp.experts.{e}")}
_SHARED_EXPERT = {
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    **_mlp("_shexp", "mlp.shared_expert"),
}
_LOCAL_EXPERTS = {"expert_count": "num_local_experts", "expert_used_count": "num_experts_per_tok"}
_EXPERT_SIZES = ("expert_feed_forward_length", "expert_shared_feed_forward_length")

_DECODER = Family(
    "",
    "",
    keys={"attention.layer_norm_rms_epsilon": "rms_norm_eps"},
    names={**_TABLES, **_ATTENTION, **_mlp("", "mlp")},
    derive=(configs.decoder,),
    undo=(undo.squeezed,),
    evident=("vocab_size", "attention.value_length"),
)
_PLAIN = _DECODER.extended("", "", undo=(undo.fused_qkv,))
_LLAMA = _PLAIN.extended("", "", undo=(undo.paired_rotation,))

_QWEN_MOE = {
    "keys": {"expert_count": "num_experts", "expert_used_count": "num_experts_per_tok"},
    "derive": (configs.qwen_moe,),
    "undo": (undo.fused_experts,),
    "evident": _EXPERT_SIZES,
}
_QWEN3 = _PLAIN.extended("qwen3", "Qwen3ForCausalLM", names=_HEAD_NORMS)
_QWEN35 = _DECODER.extended(
    "qwen3_5_text",
    "Qwen3_5ForCausalLM",
    keys={
        "ssm.conv_kernel": "linear_conv_kernel_dim",
        "ssm.state_size": "linear_key_head_dim",
        "ssm.group_count": "linear_num_key_heads",
        "ssm.time_step_rank": "linear_num_value_heads",
    },
    names={
        **_HEAD_NORMS,
        "post_attention_norm": "post_attention_layernorm",
        "attn_qkv": "linear_attn.in_proj_qkv",
        "attn_gate": "linear_attn.in_proj_z",
        "ssm_beta": "linear_attn.in_proj_b",
        "ssm_alpha": "linear_attn.in_proj_a",
        "ssm_conv1d": "linear_attn.conv1d",
        "ssm_a": "linear_attn.A_log",
        "ssm_dt.bias": "linear_attn.dt_bias",
        "ssm_norm": "linear_attn.norm",
        "ssm_out": "linear_attn.out_proj",
    },
    derive=(configs.qwen35,),
    undo=(undo.added_ones, undo.tiled_value_heads, undo.state_space),
    evident=("attention.recurrent_layers", "full_attention_interval", "rope.dimension_sections"),
)

_GEMMA = _PLAIN.extended(
    "",
    "",
    names={
        "post_attention_norm": "post_attention_layernorm",
        "ffn_norm": "pre_feedforward_layernorm",
        "post_ffw_norm": "post_feedforward_layernorm",
    },
)

_GRANITE = _LLAMA.extended(
    "granite",
    "GraniteForCausalLM",
    keys={
        "embedding_scale": "embedding_multiplier",
        "residual_scale": "residual_multiplier",
        "logit_scale": "logits_scaling",
    },
    derive=(configs.granite,),
    # A hybrid that has only attention is stored as a dense model or an MoE, with these keys.
    evident=(
        "ssm.conv_kernel",
        "ssm.state_size",
        "ssm.group_count",
        "ssm.inner_size",
        "ssm.time_step_rank",
    ),
)
_GRANITE_MOE = _GRANITE.extended(
    "",
    "",
    keys=_LOCAL_EXPERTS | {"expert_shared_feed_forward_length": "shared_intermediate_size"},
    names={
        "ffn_gate_inp": "block_sparse_moe.router.layer",
        "ffn_gate_up_exps": "block_sparse_moe.input_linear",
        "ffn_down_exps": "block_sparse_moe.output_linear",
        **dict.fromkeys(("ffn_gate_up", "ffn_gate_up_shexp"), "shared_mlp.input_linear"),
        **dict.fromkeys(("ffn_down", "ffn_down_shexp"), "shared_mlp.output_linear"),
    },
    undo=(undo.separate_gates,),
)

_ENCODER = Family(
    "",
    "",
    keys={"attention.layer_norm_epsilon": "layer_norm_eps"},
    names={
        "token_embd": "embeddings.word_embeddings",
        "token_types": "embeddings.token_type_embeddings",
    },
    derive=(configs.bert,),
    undo=(undo.squeezed,),
    evident=(
        "vocab_size",
        "classifier.output_labels",
        "attention.key_length",
        "attention.value_length",
    ),
    is_causal=False,
)

FAMILIES = {
    "llama": _LLAMA.extended(
        "llama",
        "LlamaForCausalLM",
        keys=_LOCAL_EXPERTS,
        names={
            "ffn_gate_inp": "block_sparse_moe.gate",
            "ffn_gate_exps": "block_sparse_moe.experts.{e}.w1",
            "ffn_down_exps": "block_sparse_moe.experts.{e}.w2",
            "ffn_up_exps": "block_sparse_moe.experts.{e}.w3",
        },
        derive=(configs.llama,),
        undo=(undo.fused_experts,),
    ),
    "mistral3": _LLAMA.extended("ministral3", "Ministral3ForCausalLM", derive=(configs.mistral3,)),
    "qwen2": _PLAIN.extended("qwen2", "Qwen2ForCausalLM"),
    "qwen2moe": _PLAIN.extended(
        "qwen2_moe", "Qwen2MoeForCausalLM", names=_EXPERTS | _SHARED_EXPERT, **_QWEN_MOE
    ),
    "qwen3": _QWEN3,
    "qwen3moe": _QWEN3.extended(
        "qwen3_moe",
        "Qwen3MoeForCausalLM",
        names=_EXPERTS,
        defaults={"norm_topk_prob": True},
        **_QWEN_MOE,
    ),
    "qwen35": _QWEN35,
    "qwen35moe": _QWEN35.extended(
        "qwen3_5_moe_text", "Qwen3_5MoeForCausalLM", names=_EXPERTS | _SHARED_EXPERT, **_QWEN_MOE
    ),
    "gemma2": _GEMMA.extended(
        "gemma2",
        "Gemma2ForCausalLM",
        keys={
            "attention.sliding_window": "sliding_window",
            "attn_logit_softcapping": "attn_logit_softcapping",
            "final_logit_softcapping": "final_logit_softcapping",
        },
        derive=(configs.gemma2,),
        undo=(undo.added_ones,),
    ),
    "gemma3": _GEMMA.extended(
        "gemma3_text",
        "Gemma3ForCausalLM",
        names=_HEAD_NORMS,
        derive=(configs.gemma2, configs.gemma3),
        undo=(undo.added_ones,),
    ),
    "gemma4": _GEMMA.extended(
        "gemma4_text",
        "Gemma4ForCausalLM",
        keys={
            "attention.shared_kv_layers": "num_kv_shared_layers",
            "embedding_length_per_layer_input": "hidden_size_per_layer_input",
            "expert_count": "num_experts",
            "expert_used_count": "top_k_experts",
            "expert_feed_forward_length": "moe_intermediate_size",
        },
        names={
            **_HEAD_NORMS,
            "per_layer_token_embd": "model.embed_tokens_per_layer",
            "per_layer_model_proj": "model.per_layer_model_projection",
            "per_layer_proj_norm": "model.per_layer_projection_norm",
            "inp_gate": "per_layer_input_gate",
            "proj": "per_layer_projection",
            "post_norm": "post_per_layer_input_norm",
            "layer_output_scale.weight": "layer_scalar",
            "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
            "post_ffw_norm_1": "post_feedforward_layernorm_1",
            "post_ffw_norm_2": "post_feedforward_layernorm_2",
            "ffn_gate_inp.weight": "router.proj.weight",
            "ffn_gate_inp.scale": "router.scale",
            "ffn_down_exps.scale": "router.per_expert_scale",
            "ffn_gate_up_exps.weight": "experts.gate_up_proj",
            "ffn_down_exps.weight": "experts.down_proj",
        },
        derive=(configs.gemma3, configs.gemma4),
        undo=(undo.separate_expert_gates,),
        evident=("attention.value_length_swa",),
    ),
    "phi2": _PLAIN.extended(
        "phi",
        "PhiForCausalLM",
        keys={"attention.layer_norm_epsilon": "layer_norm_eps"},
        names={
            "output_norm": "model.final_layernorm",
            "attn_output": "self_attn.dense",
            "ffn_up": "mlp.fc1",
            "ffn_down": "mlp.fc2",
        },
        derive=(configs.phi2,),
    ),
    "phi3": _DECODER.extended(
        "phi3",
        "Phi3ForCausalLM",
        names={"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"},
        derive=(configs.phi3,),
    ),
    "granite": _GRANITE.extended(
        "granite", "GraniteForCausalLM", evident=("expert_shared_feed_forward_length",)
    ),
    "granitemoe": _GRANITE_MOE.extended(
        "granitemoe", "GraniteMoeForCausalLM", derive=(configs.granite_moe,)
    ),
    "granitehybrid": _GRANITE_MOE.extended(
        "granitemoehybrid",
        "GraniteMoeHybridForCausalLM",
        keys={
            "ssm.conv_kernel": "mamba_d_conv",
            "ssm.state_size": "mamba_d_state",
            "ssm.group_count": "mamba_n_groups",
            "ssm.time_step_rank": "mamba_n_heads",
        },
        names={
            "ssm_in": "mamba.in_proj",
            "ssm_conv1d": "mamba.conv1d",
            "ssm_dt.bias": "mamba.dt_bias",
            "ssm_a": "mamba.A_log",
            "ssm_d": "mamba.D",
            "ssm_norm": "mamba.norm",
            "ssm_out": "mamba.out_proj",
        },
        derive=(configs.granite_hybrid,),
        undo=(undo.state_space,),
    ),
    "gpt-oss": _PLAIN.extended(
        "gpt_oss",
        "GptOssForCausalLM",
        keys=_LOCAL_EXPERTS | {"attention.sliding_window": "sliding_window"},
        names={
            "post_attention_norm": "post_attention_layernorm",
            "attn_sinks.weight": "self_attn.sinks",
            "ffn_gate_inp": "mlp.router",
            "ffn_pairs_exps.weight": "mlp.experts.gate_up_proj",
            "ffn_pairs_exps.bias": "mlp.experts.gate_up_proj_bias",
            "ffn_down_exps.weight": "mlp.experts.down_proj",
            "ffn_down_exps.bias": "mlp.experts.down_proj_bias",
        },
        derive=(configs.gpt_oss,),
        undo=(undo.fused_experts, undo.separate_pairs),
        evident=_EXPERT_SIZES,
    ),
    "deepseek2": _DECODER.extended(
        "deepseek_v2",
        "DeepseekV2ForCausalLM",
        keys={
            "attention.kv_lora_rank": "kv_lora_rank",
            "leading_dense_block_count": "first_k_dense_replace",
            "expert_count": "n_routed_experts",
            "expert_used_count": "num_experts_per_tok",
            "expert_shared_count": "n_shared_experts",
            "expert_feed_forward_length": "moe_intermediate_size",
            "expert_weights_scale": "routed_scaling_factor",
            "expert_weights_norm": "norm_topk_prob",
        },
        names={
            **_EXPERTS,
            **_mlp("_shexp", "mlp.shared_experts"),
            "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
            "attn_q_a": "self_attn.q_a_proj",
            "attn_q_a_norm": "self_attn.q_a_layernorm",
            "attn_q_b": "self_attn.q_b_proj",
            "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
            "attn_kv_a_norm": "self_attn.kv_a_layernorm",
            "attn_kv_b": "self_attn.kv_b_proj",
        },
        derive=(configs.deepseek,),
        undo=(undo.fused_experts, undo.absorbed_projections),
        defaults={
            "norm_topk_prob": False,
            "routed_scaling_factor": 1.0,
            "first_k_dense_replace": 0,
        },
    ),
    "bert": replace(_ENCODER, block="encoder.layer.{n}.").extended(
        "bert",
        "BertModel",
        names={
            "position_embd": "embeddings.position_embeddings",
            "token_embd_norm": "embeddings.LayerNorm",
            "attn_q": "attention.self.query",
            "attn_k": "attention.self.key",
            "attn_v": "attention.self.value",
            "attn_output": "attention.output.dense",
            "attn_output_norm": "attention.output.LayerNorm",
            "ffn_up": "intermediate.dense",
            "ffn_down": "output.dense",
            "layer_output_norm": "output.LayerNorm",
        },
        undo=(undo.fused_qkv,),
    ),
    "nomic-bert": replace(_ENCODER, block="encoder.layers.{n}.").extended(
        "nomic_bert",
        "NomicBertModel",
        names={
            "token_embd_norm": "emb_ln",
            "attn_qkv": "attn.Wqkv",
            "attn_output": "attn.out_proj",
            "attn_output_norm": "norm1",
            "ffn_up": "mlp.fc11",
            "ffn_gate": "mlp.fc12",
            "ffn_down": "mlp.fc2",
            "layer_output_norm": "norm2",
        },
        derive=(configs.nomic_bert,),
    ),
}


def family_of(model: Model) -> Family:
    kind = model.get("general.type", "model")
    if (
        kind in ("mmproj", "clip-vision", "projector")
        or model.get("general.architecture", "") == "clip"
    ):
        raise Refusal(
            f"{model.name} is a projector for images or sound, which is no model by itself. Name "
            "the language model's file; it is served for text alone."
        )
    if kind != "model":
        cure = (
            "give --lora-modules the adapter as PEFT saved it" if kind == "adapter" else "not this"
        )
        raise Refusal(
            f"{model.name} is a GGUF {kind}, and no model. Name the model's file, and {cure}."
        )
    if model.architecture not in FAMILIES:
        raise Refusal(
            f"{model.name} has the architecture {model.architecture}, which cpu-backend cannot "
            f"read from GGUF. It reads {', '.join(FAMILIES)}. Use the checkpoint that the file was "
            "converted from, with --quantization cpu_int4."
        )
    if "token_embd.weight" not in model.tensors:
        raise Refusal(
            f"{model.name} lacks token_embd.weight, so it is no whole model. Name the model's file."
        )
    return FAMILIES[model.architecture]


def config_of(model: Model, family: Family) -> Config:
    """Refuses a key that is not understood, since it may change what the model computes."""
    config = {"model_type": family.model_type, "architectures": [family.architecture]}
    config = {**config, "dtype": "bfloat16", **configs.common(model), **family.defaults}
    stated = {name: model.get(f".{key}", None) for key, name in family.keys.items()}
    config |= {name: value for name, value in stated.items() if value is not None}
    for derive in family.derive:
        config |= derive(model, config)
    usual = {"attention.causal": family.is_causal, "rope.scaling.yarn_ext_factor": 1}
    # Of other families, llama.cpp does not read the last. For Granite, it turns the rotation on.
    usual["rope.scaling.finetuned"] = family.model_type.startswith("granite") or model.get(
        ".rope.scaling.finetuned", False
    )
    for key in sorted(model.unread):
        owner, _, own = key.partition(".")
        is_ours = owner == model.architecture and own not in (*family.evident, "pooling_type")
        if (is_ours or "hadamard" in key) and (value := model.get(key)) != usual.get(own, 0):
            raise Refusal(
                f"{model.name} has {key} = {value!r:.80}, which may change what the model "
                "computes, and which cpu-backend cannot apply. Use the checkpoint that it was "
                "converted from."
            )
    return config
