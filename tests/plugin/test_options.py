"""No option of vLLM is ignored by accident: options.toml says what becomes of each.

When a new release fails here, read what the new field does. Build it or refuse it, and list it.
"""

import dataclasses
import re
import tomllib
from pathlib import Path

import msgspec
import pytest
import vllm.config
from vllm import PoolingParams, SamplingParams
from vllm.config import KVTransferConfig, VllmConfig
from vllm.v1.core.sched.output import CachedRequestData, NewRequestData, SchedulerOutput

from cpu_backend.errors import Refusal
from tests.plugin.test_refusals import configure

ROOTS = (VllmConfig, SamplingParams, PoolingParams)
ROOTS += (SchedulerOutput, NewRequestData, CachedRequestData)
TABLE = Path(__file__).with_name("options.toml")


def classes():
    return tomllib.loads(TABLE.read_text())


def field_types(cls):
    if issubclass(cls, msgspec.Struct):
        return {name: cls.__annotations__.get(name) for name in cls.__struct_fields__}
    return {field.name: field.type for field in dataclasses.fields(cls)}


def nested(annotation):
    """The classes of vllm.config that an annotation names. Some annotations are strings."""
    modules = [each for each in vars(vllm.config).values() if isinstance(each, type(vllm))]
    known = {name: cls for module in modules for name, cls in vars(module).items()}
    named = [known.get(name) for name in re.findall(r"\w+Config\b", str(annotation))]
    return [c for c in named if dataclasses.is_dataclass(c) and "vllm.config" in c.__module__]


def test_every_field_is_classed_once():
    table, reached, waiting = classes(), set(), list(ROOTS)
    while waiting:
        cls = waiting.pop()
        if cls.__name__ in reached:
            continue
        reached.add(cls.__name__)
        kinds, types = table.get(cls.__name__, {}), field_types(cls)
        assert kinds.keys() <= {"run", "refused", "irrelevant"}
        assert sorted(" ".join(kinds.values()).split()) == sorted(types), cls.__name__
        for name in kinds.get("run", "").split():
            waiting += nested(types[name])
    assert reached == table.keys()


def flag(name, value=True, **more):
    return name, {name.partition(".")[2]: value, **more}


def drafting(name, value):
    ngram = {"method": "ngram", "num_speculative_tokens": 2, name: value}
    if value == "synthetic":
        ngram["synthetic_acceptance_length"] = 2
    return f"SpeculativeConfig.{name}", {"speculative_config": ngram}


def attention(name, value):
    return f"AttentionConfig.{name}", {"attention_config": {name: value}}


EXPERTS = {"family": "qwen3_moe", "architecture": "Qwen3MoeForCausalLM"}
VISION = {
    "family": "llava",
    "architecture": "LlavaForConditionalGeneration",
    "hf": {"dtype": "float16"},
}
CHECKSUMS = {"kv_connector": "ExampleConnector", "kv_role": "kv_both", "enable_kv_checksum": True}
REFUSED = dict(
    [
        flag("VllmConfig.watermark_config", {"key": 1}),
        flag("VllmConfig.ec_transfer_config", vllm.config.ECTransferConfig()),
        flag("VllmConfig.model_share_config", {"token": "secret"}),
        flag("VllmConfig.weight_transfer_config", {"backend": "ipc"}),
        flag(
            "ModelConfig.quantization_config", {"linear": "fp8_per_tensor"}, quantization="cpu_int8"
        ),
        flag("ModelConfig.checkpoint_prepare_on_startup", enable_sleep_mode=True),
        flag("ModelConfig.sleep_preserve_parameter_names", ["*norm*"], enable_sleep_mode=True),
        flag("CacheConfig.use_replayssm"),
        flag("CacheConfig.kv_sharing_fast_prefill"),
        flag("CacheConfig.kv_offloading_size", 1),
        flag("CacheConfig.enable_extensible_kv_cache"),
        flag("ParallelConfig.prefill_context_parallel_size", 2),
        flag("ParallelConfig.decode_context_parallel_size", 2, tensor_parallel_size=2),
        flag("ParallelConfig.enable_hc_sp"),
        flag("ParallelConfig.enable_expert_parallel", **EXPERTS),
        flag("ParallelConfig.enable_batch_sharded_sampling", tensor_parallel_size=2),
        flag("ParallelConfig.enable_eplb", **EXPERTS),
        flag("ParallelConfig.enable_elastic_ep", **EXPERTS),
        flag("ParallelConfig.numa_bind"),
        flag("ParallelConfig.enable_fault_tolerance"),
        attention("backend", "FLASH_ATTN"),
        attention("backend_per_kind", {"full_attention": "FLASH_ATTN"}),
        attention("hisparse_config", {}),
        attention("use_non_causal", True),
        flag("AuxOutputConfig.enable_return_routed_experts", **EXPERTS),
        (
            "MambaConfig.enable_stochastic_rounding",
            {"enable_mamba_cache_stochastic_rounding": True},
        ),
        (
            "KVTransferConfig.enable_kv_checksum",
            {"kv_transfer_config": KVTransferConfig(**CHECKSUMS)},
        ),
        flag("UVAOffloadConfig.cpu_offload_gb", 1),
        flag("PrefetchOffloadConfig.offload_group_size", 2),
        flag("MultiModalConfig.mm_encoder_only", **VISION),
        flag("MultiModalConfig.mm_encoder_attn_dtype", "fp8", **VISION),
        flag("LoRAConfig.enable_tower_connector_lora", enable_lora=True, **VISION),
        flag("LoRAConfig.enable_moe_shared_loras", enable_lora=True, **EXPERTS),
        drafting("attention_backend", "FLASH_ATTN"),
        drafting("enable_adaptive_verification", True),
        drafting("kv_cache_dtype", "fp8"),
        drafting("num_speculative_tokens_per_batch_size", [(1, 4, 2)]),
        drafting("parallel_drafting", True),
        drafting("prefill_context_kv_only", True),
        drafting("rejection_sample_method", "synthetic"),
    ]
)


def test_each_refusal_is_tried():
    refused = {(cls, kinds.get("refused", "")) for cls, kinds in classes().items()}
    assert {f"{cls}.{name}" for cls, names in refused for name in names.split()} == REFUSED.keys()


@pytest.mark.parametrize("field", REFUSED)
def test_a_refused_option_stops_the_start(tmp_path, field):
    with pytest.raises((Refusal, ValueError), match=r"Remove|support|cannot|parallelism|requires"):
        configure(tmp_path, **REFUSED[field])


def test_weights_are_not_loaded_from_peers(tmp_path):
    with pytest.raises(Refusal, match="--load-format model_share"):
        configure(tmp_path, load_format="model_share")
