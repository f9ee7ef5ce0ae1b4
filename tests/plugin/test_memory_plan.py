"""The memory plan, of models of which only config.json exists."""

import json

import pytest
import torch
import transformers
from transformers import AutoConfig
from vllm.engine.arg_utils import EngineArgs

from cpu_backend.cli.main import main
from cpu_backend.errors import Refusal
from cpu_backend.plugin.config.memory_plan import MemoryPlan
from tests.engine.support import inspecting_models_here
from tests.host.machines import cpu_files, node_files, write

MIB, GIB = 2**20, 2**30
STEP = 512


def dense(layers, hidden, inner, heads, kv_heads, vocabulary, context, **more):
    names = "num_hidden_layers hidden_size intermediate_size num_attention_heads"
    names += " num_key_value_heads vocab_size max_position_embeddings"
    sizes = (layers, hidden, inner, heads, kv_heads, vocabulary, context)
    return dict(zip(names.split(), sizes, strict=True)) | more


GRANITE_4_H_TINY = dense(40, 1536, 512, 12, 4, 100352, 131072) | {
    "layer_types": (["mamba"] * 5 + ["attention"] + ["mamba"] * 4) * 4,
    "num_local_experts": 64,
    "num_experts_per_tok": 6,
    "shared_intermediate_size": 1024,
    "mamba_n_heads": 48,
    "mamba_d_head": 64,
    "mamba_d_state": 128,
    "position_embedding_type": "nope",
    "tie_word_embeddings": True,
}
LLAMA_8B = dense(32, 4096, 14336, 32, 8, 128256, 131072)
XLM_R_LARGE = dense(24, 1024, 4096, 16, 16, 250002, 8194, type_vocab_size=1, num_labels=1)
# The architecture, its published sizes, and the bytes of cache that a full-length request holds.
PUBLISHED = {
    "Llama 3.1 8B": ("LlamaForCausalLM", LLAMA_8B, 131072 * 32 * 2 * 8 * 128 * 2),
    "Qwen3 0.6B": (
        "Qwen3ForCausalLM",
        dense(28, 1024, 3072, 16, 8, 151936, 40960, head_dim=128, tie_word_embeddings=True),
        40960 * 28 * 2 * 8 * 128 * 2,
    ),
    "Mixtral 8x7B": (
        "MixtralForCausalLM",
        dense(32, 4096, 14336, 32, 8, 32000, 32768),
        32768 * 32 * 2 * 8 * 128 * 2,
    ),
    "DeepSeek-V3": (
        "DeepseekV3ForCausalLM",
        {"max_position_embeddings": 163840, "topk_method": "noaux_tc", "scoring_func": "sigmoid"},
        163840 * 61 * (512 + 64) * 2,
    ),
    "Gemma 3 12B": (
        "Gemma3ForCausalLM",
        dense(48, 3840, 15360, 16, 8, 262208, 131072, head_dim=256, sliding_window=1024),
        (8 * 131072 + 40 * (1024 + STEP)) * 2 * 8 * 256 * 2,
    ),
    "gpt-oss 20B": (
        "GptOssForCausalLM",
        {"num_hidden_layers": 24, "num_local_experts": 32},
        (12 * 131072 + 12 * (128 + STEP)) * 2 * 8 * 64 * 2,
    ),
    "Phi-3 mini 4k": ("Phi3ForCausalLM", {}, 4096 * 32 * 2 * 32 * 96 * 2),
    "GPT-2": ("GPT2LMHeadModel", {}, 1024 * 12 * 2 * 768 * 2),
    "Granite 4 H tiny": (
        "GraniteMoeHybridForCausalLM",
        GRANITE_4_H_TINY,
        # A step reads one float32 state of each recurrent layer, and writes another.
        131072 * 4 * 2 * 4 * 128 * 2 + 36 * 2 * 48 * 64 * 128 * 4,
    ),
    "Qwen3-Next 80B": (
        "Qwen3NextForCausalLM",
        {"max_position_embeddings": 262144},
        262144 * 12 * 2 * 2 * 256 * 2 + 36 * 2 * 32 * 128 * 128 * 4,
    ),
    "XLM-R large": ("XLMRobertaForSequenceClassification", XLM_R_LARGE, 0),
}


def only_config(folder, architecture, sizes):
    """Returns the number of parameters that transformers gives it."""
    kind = getattr(transformers, architecture)
    config = kind.config_class(**sizes, architectures=[architecture], dtype="bfloat16")
    config.save_pretrained(folder)
    with torch.device("meta"):
        return kind(config).num_parameters()


@pytest.fixture
def plan(tmp_path, capfd):
    """`cpu-backend plan` on a machine of two nodes, with so many GiB each."""

    def run(*flags, gib=1024, as_json=True):
        files = (cpu_files(8), node_files(0, "0-3", gib), node_files(1, "4-7", gib))
        root = write(tmp_path / f"root{gib}", *files, {"proc/cpuinfo": "flags : avx2 fma f16c"})
        words = [str(tmp_path), "--sysroot", str(root), "--skip-tokenizer-init", *flags]
        capfd.readouterr()
        with inspecting_models_here():
            assert main(["plan", *words, *["--json"] * as_json]) == 0
        printed = capfd.readouterr().out
        # A log that vLLM sets up during this test keeps pytest's stream, and comes first.
        return json.loads(printed.splitlines()[-1])["model"] if as_json else printed

    return run


def configure(folder, **options):
    with inspecting_models_here():
        return EngineArgs(str(folder), skip_tokenizer_init=True, **options).create_engine_config()


@pytest.mark.parametrize("name", PUBLISHED)
def test_weights_and_cache_of_published_models(tmp_path, plan, name):
    architecture, sizes, cache = PUBLISHED[name]
    parameters = only_config(tmp_path, architecture, sizes)
    found = plan(*([f"--max-num-batched-tokens={STEP}"] if cache else []))
    assert found["weights_bytes"] == pytest.approx(2 * parameters, rel=0.02)
    assert found["kv_bytes_per_request"] == pytest.approx(cache, rel=0.05)
    assert found["fits"]
    assert found["decode_tokens_per_s"] is None, "another machine cannot be timed"


def test_flags_change_the_plan(tmp_path, plan):
    parameters = only_config(tmp_path, "LlamaForCausalLM", LLAMA_8B)
    whole = plan(gib=8)
    assert not whole["fits"]
    assert "does not fit" in plan(gib=8, as_json=False)
    small = plan("--quantization=cpu_int4", "--max-model-len=8192", "--kv-cache-dtype=fp8", gib=8)
    assert small["fits"]
    assert 4.5 < 8 * small["weights_bytes"] / parameters < 5.1
    assert small["kv_bytes_per_request"] == pytest.approx(whole["kv_bytes_per_request"] / 32, 0.02)
    for flag in ("--tensor-parallel-size=2", "--pipeline-parallel-size=2"):
        half = plan(flag)
        for key in ("weights_bytes", "kv_bytes_per_request"):
            assert half[key] == pytest.approx(whole[key] / 2, rel=0.01)


def test_the_decode_rate_here_follows_the_bytes_that_a_token_reads(tmp_path, capfd, monkeypatch):
    """Of Mixtral's 46.7 billion weights, a token uses 12.9 less the embedding."""
    only_config(tmp_path, *PUBLISHED["Mixtral 8x7B"][:2])
    monkeypatch.setattr("cpu_backend.plugin.planning._bandwidth", lambda *_: 100e9)
    with inspecting_models_here():
        main(["plan", str(tmp_path), "--json", "--skip-tokenizer-init"])
    rate = json.loads(capfd.readouterr().out)["model"]["decode_tokens_per_s"]
    assert rate == pytest.approx(100e9 / (2 * 12.75e9), rel=0.01)


def test_a_hybrid_with_experts_in_fp8_is_planned_at_a_byte_a_weight(tmp_path, plan):
    sizes = GRANITE_4_H_TINY | {"quantization_config": {"quant_method": "fp8"}}
    parameters = only_config(tmp_path, "GraniteMoeHybridForCausalLM", sizes)
    assert 1 < plan()["weights_bytes"] / parameters < 1.07


def test_an_encoder_needs_no_cache(tmp_path, monkeypatch):
    only_config(tmp_path, "XLMRobertaForSequenceClassification", XLM_R_LARGE)
    monkeypatch.setenv("VLLM_CPU_KVCACHE_SPACE", "0.5")
    assert MemoryPlan.read(configure(tmp_path)).demand.all_requests == 0


def test_the_step_follows_a_context_that_the_models_hook_has_shortened(tmp_path):
    only_config(tmp_path, "EmbeddingGemma2Model", {})
    config = configure(tmp_path, language_model_only=True)
    assert config.model_config.hf_text_config.max_position_embeddings > 100_000
    assert config.scheduler_config.max_num_batched_tokens == config.model_config.max_model_len


def test_adapter_slots_are_refused_before_they_are_allocated(tmp_path):
    AutoConfig.for_model("qwen3", **dense(2, 512, 1024, 4, 4, 512, 512)).save_pretrained(tmp_path)
    options = {"enable_lora": True, "max_lora_rank": 512, "dtype": "bfloat16"}
    options["hf_overrides"] = {"architectures": ["Qwen3ForCausalLM"]}
    one_slot = 2 * 512 * (4 * 1024 + 3 * 1536) * 2
    planned = MemoryPlan.read(configure(tmp_path, max_loras=2, **options)).demand.adapters
    assert planned == pytest.approx(4 * one_slot, rel=0.02)
    with pytest.raises(Refusal, match=r"GiB of LoRA adapters.*Lower --max-loras"):
        configure(tmp_path, max_loras=1_000_000, **options)
