"""A quantization_config passes as its tool writes it, and is refused with any other key."""

import json

import pytest
from compressed_tensors.quantization import QuantizationConfig
from transformers import AutoRoundConfig, AwqConfig, FineGrainedFP8Config, GPTQConfig

from cpu_backend.errors import Refusal
from cpu_backend.plugin.quantization.scheme import read_scheme

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}
FP8 = {"quant_method": "fp8"}
AUTO_GPTQ = GPTQ | {
    "damp_percent": 0.01,
    "desc_act": True,
    "static_groups": False,
    "sym": True,
    "true_sequential": True,
    "model_name_or_path": None,
    "model_file_base_name": "model",
    "is_marlin_format": False,
}
OPTIMUM = GPTQ | {"use_cuda_fp16": False, "use_exllama": True, "exllama_config": {"version": 1}}
GPTQ_MODEL = GPTQ | {
    "method": "gptq",
    "format": "gptq",
    "checkpoint_format": "gptq",
    "pack_dtype": "int32",
    "lm_head": False,
    "meta": {"quantizer": ["gptqmodel:5.0.0"]},
    "dynamic": {"-:.*gate$": {}, "+:.*down_proj": {"bits": 8, "group_size": 32}},
}


def compressed(preset="W4A16", group=(), weights=(), **top):
    config = QuantizationConfig(config_groups={preset: ["Linear"]}, format="pack-quantized")
    config = config.model_dump(mode="json") | top
    config["config_groups"][preset].update(group)
    config["config_groups"][preset]["weights"].update(weights)
    return config


def test_what_the_tools_write_passes():
    classes = (GPTQConfig(4, dataset="c4"), AwqConfig(), AutoRoundConfig(), FineGrainedFP8Config())
    written = [json.loads(json.dumps(each.to_dict())) for each in classes]
    written += [compressed(preset) for preset in ("W4A16", "W8A8", "FP8", "FP8_BLOCK")]
    written += [AUTO_GPTQ, OPTIMUM, GPTQ_MODEL]
    assert [read_scheme(each).bits for each in written] == [4, 4, 4, 8, 4, 8, 8, 8, 4, 4, 8]


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (GPTQ | {"rotation": "hadamard"}, "rotation: 'hadamard'"),
        (GPTQ | {"is_marlin_format": True}, "is_marlin_format: True"),
        (GPTQ | {"shuffled_rows": 3}, "shuffled_rows: 3"),
        (GPTQ | {"scales_multiply": False}, "scales_multiply: False"),
        (GPTQ | {"adapter": {"name": "lora", "rank": 32}}, "adapter"),
        (GPTQ | {"pack_dtype": "int16"}, "pack_dtype: 'int16'"),
        (GPTQ | {"format": "gptq_v2", "checkpoint_format": "gptq"}, "gptq and gptq_v2"),
        (GPTQ | {"dynamic": {"+:.*": {"rotation": "random"}}}, "rotation"),
        (GPTQ | {"quant_method": "awq", "backend": "llm-awq"}, "llm-awq"),
        (GPTQ | {"quant_method": "auto-round", "data_type": "mx_fp"}, "mx_fp"),
        (GPTQ | {"quant_method": "auto-round", "spinquant_config": {"r1": True}}, "spinquant"),
        (GPTQ | {"quant_method": "auto-round", "packing_format": "gptq:marlin"}, "gptq:marlin"),
        (FP8 | {"weight_scale_semantics": "logarithm"}, "logarithm"),
        (FP8 | {"expert_dtype": "fp4"}, "expert_dtype: 'fp4'"),
        (FP8 | {"format": "float8_e5m2"}, "e5m2"),
        (FP8 | {"smoothing": "awq"}, "smoothing"),
        (compressed(permutation="random"), "permutation"),
        (compressed(group={"codebook": "nf4"}), "codebook"),
        (compressed(weights={"sub_block_structure": [1, 16]}), "sub_block_structure"),
        (compressed(weights={"strategy": "tensor_group"}), "tensor_group"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_any_other_key_is_refused_by_name(config, named):
    with pytest.raises(Refusal, match=named):
        read_scheme(config)
