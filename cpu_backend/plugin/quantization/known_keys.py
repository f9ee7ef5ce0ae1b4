"""The keys that a `quantization_config` may have. Any other might change what a weight means.

They are those that transformers, optimum, AutoGPTQ, GPTQModel, AutoAWQ, auto-round, ModelOpt and
compressed-tensors write.
"""

from collections.abc import Collection, Mapping
from typing import Any

from cpu_backend.errors import Refusal

# How the codes were found.
_CALIBRATION = """
    act_group_aware amp autoround_version batch_size cache_block_outputs damp_auto_increment
    damp_percent dataset enable_alg_ext enable_minmax_tuning enable_norm_bias_tuning
    enable_quanted_input gradient_accumulate_steps hyb_act iters low_gpu_mem_usage lr meta minmax_lr
    model_file_base_name model_name_or_path model_seqlen module_name_preceding_first_block mse
    n_samples nsamples pad_token_id provider seqlen static_groups tokenizer train_bs true_sequential
    use_quant_input
"""
# Which layers are quantized, and with what kind of grid. The tensors show both.
_EVIDENT = """
    block_name_to_quantize desc_act ignore ignored_layers lm_head modules_in_block_to_quantize
    modules_to_convert modules_to_not_convert quant_block_list scale_dtype supported_types sym
    to_quant_block_names zero_point
"""
# Other engines' kernels, and their treatment of activations and the KV cache.
_RUN_TIME = """
    act_bits act_data_type act_dynamic act_group_size act_sym activation_scheme dequantize
    disable_exllama do_fuse exllama_config fuse_max_seq_len kv_cache_scheme max_input_length
    modules_to_fuse run_compressed static_attention_dtype static_attention_granularity
    static_kv_dtype static_kv_granularity use_cuda_fp16 use_exllama use_optimized_inference
"""
_HARMLESS = {"quant_method", *_CALIBRATION.split(), *_EVIDENT.split(), *_RUN_TIME.split()}

# The rest are read or checked in scheme.py.
_LAYERS = """
    backend bits checkpoint_format data_type dynamic extra_config format group_size method
    pack_dtype regex_config
"""
WORDS = {*_LAYERS.split(), "packing_format", "q_group_size", "version", "w_bit"}
FP8 = {
    *_LAYERS.split(),
    *("expert_dtype", "fmt", "scale_fmt", "store_dtype", "weight_block_size"),
    *("weight_scale_method", "weight_scale_semantics"),
}
COMPRESSED = {
    *("config_groups", "format", "global_compression_ratio", "quantization_status"),
    *("sparsity_config", "version"),
}
MODELOPT = {
    *("config_groups", "exclude_modules", "group_size", "producer", "quant_algo"),
    "quantized_layers",
}
COMPRESSED_GROUP = {"format", "input_activations", "output_activations", "targets", "weights"}
COMPRESSED_WEIGHTS = {
    *("actorder", "block_structure", "dynamic", "group_size", "num_bits", "observer"),
    *("observer_kwargs", "strategy", "symmetric", "type", "zp_dtype"),
}

# Features that we lack, which tools also name in order to say that they are off.
_SWITCHES = ("awq_gemm_checkpoint", "is_marlin_format", "rotation")


def require_known(settings: Mapping[str, Any], known: Collection[str]) -> None:
    for key, value in settings.items():
        unset = value in (None, {}, []) or (key in _SWITCHES and not value)
        if key not in known and key not in _HARMLESS and not unset:
            raise Refusal(
                f"This checkpoint's quantization_config has {key}: {value!r:.80}, which may change "
                "what its weights mean, and which cpu-backend cannot apply. Use a checkpoint "
                "without it, or the 16- or 32-bit one with --quantization cpu_int8 or cpu_int4."
            )
