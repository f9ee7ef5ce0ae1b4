"""What cannot run is refused while the configuration is built, before any weight is read."""

import logging

import pytest
import torch
from transformers import AutoConfig
from vllm.config import KVTransferConfig
from vllm.engine.arg_utils import EngineArgs

from cpu_backend.errors import Refusal
from cpu_backend.kernels import library
from cpu_backend.plugin.layers import refusing_failures
from tests.engine.support import inspecting_models_here


def configure(directory, family="qwen3", architecture="Qwen3ForCausalLM", hf=None, **options):
    """vLLM's configuration for a model of which only config.json exists."""
    small = hf or {"num_hidden_layers": 2, "hidden_size": 128, "vocab_size": 512}
    AutoConfig.for_model(family, architectures=[architecture], **small).save_pretrained(directory)
    args = EngineArgs(str(directory), skip_tokenizer_init=True, max_model_len=128, **options)
    with inspecting_models_here():
        return args.create_engine_config()


def test_defaults_suit_a_cpu(tmp_path):
    config = configure(tmp_path, async_scheduling=True)
    assert config.parallel_config.distributed_executor_backend == "uni"
    assert config.compilation_config.mode.name == "NONE"
    assert config.compilation_config.cudagraph_mode.name == "NONE"
    # Longer runs of keys stream faster; shorter ones share prefixes sooner.
    assert config.cache_config.block_size == 64
    assert not config.scheduler_config.async_scheduling


@pytest.fixture
def logged(caplog):
    logging.getLogger("vllm").addHandler(caplog.handler)
    yield caplog
    logging.getLogger("vllm").removeHandler(caplog.handler)


@pytest.mark.parametrize(("given", "used"), [(1, 32), (16, 32), (48, 64), (128, 128)])
def test_a_block_size_is_rounded_up_with_one_line(tmp_path, logged, given, used):
    assert configure(tmp_path, block_size=given).cache_config.block_size == used
    assert logged.text.count(f"--block-size {given} is rounded up to {used}") == (given != used)


def test_enforce_eager_gets_one_warning_that_names_its_cost(tmp_path, logged):
    configure(tmp_path, enforce_eager=True).__post_init__()
    (warning,) = (each for each in logged.records if each.levelno >= logging.WARNING)
    assert "--enforce-eager turns off replay" in warning.getMessage()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize(("variant", "wide"), [("avx2", "float32"), ("amx", "bfloat16")])
def test_auto_narrows_float32_only_where_bfloat16_is_multiplied(
    tmp_path, monkeypatch, dtype, variant, wide
):
    monkeypatch.setattr("cpu_backend.kernels.native.variant", lambda: variant)
    config = configure(tmp_path, hf={"dtype": dtype, "num_hidden_layers": 1, "vocab_size": 512})
    assert str(config.model_config.dtype) == f"torch.{wide if dtype == 'float32' else dtype}"


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("variant", ["avx2", "amx"])
def test_auto_keeps_the_dtype_of_a_pooling_model(tmp_path, monkeypatch, dtype, variant):
    monkeypatch.setattr("cpu_backend.kernels.native.variant", lambda: variant)
    config = configure(tmp_path, "bert", "BertModel", {"dtype": dtype, "num_hidden_layers": 1})
    assert str(config.model_config.dtype) == f"torch.{dtype}"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kv_cache_dtype": "fp8_inc"}, "--kv-cache-dtype fp8_inc.*Use auto.*fp8_e5m2"),
        ({"quantization": "cpu_repacked"}, "no quantized weights to repack"),
        ({"quantization": "fp8"}, "fp8 quantization.*cpu_int8"),
        ({"compilation_config": {"mode": 3}}, "VLLM_COMPILE.*--compilation-config"),
        ({"attention_backend": "FLASH_ATTN"}, "--attention-backend FLASH_ATTN"),
        ({"cpu_offload_gb": 1}, "--cpu-offload-gb.*Remove"),
        ({"load_format": "tensorizer"}, "tensorizer.*--load-format auto"),
        ({"enable_dbo": True}, "Remove --enable-dbo"),
        (
            {
                "kv_transfer_config": KVTransferConfig(
                    kv_connector="NixlConnector", kv_role="kv_both"
                )
            },
            "NixlConnector is not supported",
        ),
        (
            {
                "speculative_config": {"method": "ngram", "num_speculative_tokens": 2},
                "pipeline_parallel_size": 2,
            },
            "--speculative-config with pipeline parallelism",
        ),
        (
            {
                "speculative_config": {
                    "method": "ngram",
                    "num_speculative_tokens": 2,
                    "kv_cache_dtype": "fp8",
                }
            },
            "not support kv_cache_dtype",
        ),
        ({"enable_dbo": True, "kv_cache_dtype": "fp8_inc"}, "(?s)--enable-dbo.*fp8_inc"),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, dict) else "",
)
def test_options_are_refused_by_name(tmp_path, options, message):
    with pytest.raises(Refusal, match=message):
        configure(tmp_path, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"enable_lora": True, "fully_sharded_loras": True}, "--fully-sharded-loras with experts"),
        ({"enable_expert_parallel": True}, "cannot spread experts"),
    ],
)
def test_what_experts_lack_is_refused(tmp_path, options, message):
    with pytest.raises(Refusal, match=message):
        configure(tmp_path, "qwen3_moe", "Qwen3MoeForCausalLM", **options)


def compressed(form, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": form, "config_groups": groups}


@pytest.mark.parametrize(
    ("scheme", "name"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"quant_method": "gptq", "bits": 3}, "gptq of 3 bits"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "layout marlin"),
        ({"quant_method": "awq", "bits": 4, "version": "GEMV"}, "layout gemv"),
        (compressed("mxfp8-quantized", num_bits=8, type="float"), "mxfp8"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "NVFP4_AWQ"),
        (compressed("pack-quantized", num_bits=2), "int2"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_scheme_that_we_lack_is_refused(tmp_path, scheme, name):
    with pytest.raises(Refusal, match=f"quantized with .*{name}.*Use a GGUF.*cpu_int8"):
        configure(tmp_path, hf={"quantization_config": scheme})


@pytest.mark.parametrize(
    ("family", "architecture", "hf", "message"),
    [
        (
            "t5",
            "T5ForConditionalGeneration",
            {"num_layers": 1},
            "T5ForConditionalGeneration cannot run",
        ),
        ("resnet", "ResNetForImageClassification", {"num_labels": 2}, "ResNetFor.* cannot run"),
        ("bart", "BartForConditionalGeneration", {"encoder_layers": 1}, "BartFor.* cannot run"),
        ("beam", "BeamForCausalLM", {"num_labels": 2}, "only with kernels for GPUs"),
        ("deberta", "DebertaModel", {"talking_head": True}, "talking_head"),
        ("qwen3", "Qwen3ForCausalLM", {"head_dim": 640}, "heads of size 640"),
        ("qwen3", "Qwen3ForCausalLM", {"hidden_act": "mish"}, "Its layer Qwen3MLP fails.*mish"),
        ("nomic_bert", "NomicBertModel", {"num_labels": 2}, "needs the key activation_function"),
        ("afmoe", "AfmoeForCausalLM", {"num_labels": 2}, "AfmoeMoE needs the key score_func"),
    ],
    ids=[
        "t5",
        "resnet",
        "bart",
        "triton",
        "talking heads",
        "wide heads",
        "activation",
        "key",
        "layer's key",
    ],
)
def test_a_model_that_cannot_run_is_refused_in_a_few_lines(
    tmp_path, family, architecture, hf, message
):
    with pytest.raises(Refusal, match=message) as refusal:
        configure(tmp_path, family, architecture, hf)
    assert len(str(refusal.value)) < 600


def test_a_checkpoint_is_not_quantized_twice(tmp_path):
    hf = {"quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 128}}
    with pytest.raises(Refusal, match=r"already quantized, with awq.*Remove --quantization"):
        configure(tmp_path, hf=hf, quantization="cpu_int4")


@pytest.mark.parametrize(
    ("content", "message"), [(None, "is missing"), (b"not a library", "cannot be loaded")]
)
def test_a_bad_native_library_is_refused(tmp_path, monkeypatch, content, message):
    path = tmp_path / library.PATH.name
    if content is not None:
        path.write_bytes(content)
    monkeypatch.setattr(library, "PATH", path)
    library.runtime.cache_clear()
    library.variant.cache_clear()
    with pytest.raises(Refusal, match=f"native library.* {message}.*Reinstall"):
        configure(tmp_path)


def test_a_direct_call_of_a_gpu_kernel_is_explained(tmp_path):
    model = configure(tmp_path).model_config
    with pytest.raises(Refusal, match=r"GPU kernel _C\.fatrelu_and_mul"), refusing_failures(model):
        torch.ops._C.fatrelu_and_mul()
