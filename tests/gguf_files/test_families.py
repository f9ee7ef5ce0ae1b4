"""Each family, through llama.cpp's converter and quantizer, against transformers."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import gguf
import pytest
import torch
from safetensors.torch import load_file, save_file

from benchmarks import llama_build
from tests.engine.support import engine, two_cpus
from tests.models import small

pytestmark = pytest.mark.full

# The vocabulary needs padding. 320 is no multiple of 256, so the quantizer uses other types.
SIZES = {"vocab_size": 500, "hidden_size": 256, "intermediate_size": 512, "head_dim": 64}
SIZES |= {"moe_intermediate_size": 256, "shared_expert_intermediate_size": 320}
SIZES |= dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 4)
OPTIONS = {**small.OPTIONS, "max_logprobs": -1, "max_model_len": 200}


def rope(kind, theta=1e4, **more):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": theta, **more}}


def yarn(**more):
    return rope("yarn", factor=8.0, original_max_position_embeddings=64, **more)


GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.5, "logits_scaling": 0.8}
GRANITE |= {"attention_multiplier": 0.05}
HYBRID = GRANITE | {"mamba_d_head": 64, "shared_intermediate_size": 256}
HYBRID |= {"position_embedding_type": "nope", "attention_multiplier": 0.2}
GEMMA = {"query_pre_attn_scalar": 64, "tie_word_embeddings": True}
SLIDING = ["sliding_attention"] * 5 + ["full_attention"]
GEMMA4 = {"sliding_window": 40, "global_head_dim": 128, "final_logit_softcapping": 30.0}
GEMMA4 |= {"layer_types": SLIDING[-2:] * 2, "num_hidden_layers": 4}
DELTA_NET = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
DELTA_NET |= {"linear_num_value_heads": 4, "linear_key_head_dim": 32, "linear_value_head_dim": 128}
LATENT = {"kv_lora_rank": 256, "qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 64}
LATENT |= {"num_key_value_heads": 4, "head_dim": 16, "moe_intermediate_size": 1536}
LLAMA3 = {"factor": 32.0, "low_freq_factor": 20.0, "high_freq_factor": 200.0}
LLAMA3 |= {"original_max_position_embeddings": 8192}
FACTORS = {
    f"{kind}_factor": [1 + i / step for i in range(24)]
    for kind, step in (("short", 9), ("long", 2))
}

CASES = {
    "llama": ("llama", rope("llama3", 5e5, **LLAMA3) | {"max_position_embeddings": 16384}),
    "mistral": ("mistral", {"sliding_window": None, "intermediate_size": 320}),
    "mixtral": ("mixtral", {}),
    "ministral3": ("ministral3", yarn(mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.5)),
    "qwen2": ("qwen2", yarn() | {"tie_word_embeddings": True}),
    "qwen2_moe": ("qwen2_moe", {}),
    "qwen3": ("qwen3", {"head_dim": 128}),
    "qwen3_moe": ("qwen3_moe", {"norm_topk_prob": True}),
    "qwen3_5": ("qwen3_5_text", DELTA_NET),
    "qwen3_5_moe": ("qwen3_5_moe_text", DELTA_NET),
    "gemma2": ("gemma2", GEMMA),
    "gemma3": ("gemma3_text", GEMMA | {"layer_types": SLIDING, "num_hidden_layers": 6}),
    "gemma4": (
        "gemma4_text",
        GEMMA4
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "num_experts": None}
        | {"hidden_size_per_layer_input": 64, "vocab_size_per_layer_input": 500},
    ),
    "gemma4_moe": (
        "gemma4_text",
        GEMMA4
        | {"enable_moe_block": True, "top_k_experts": 2, "hidden_size_per_layer_input": 0}
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    ),
    "phi2": ("phi", {"intermediate_size": 1024, "num_key_value_heads": 4}),
    "phi3": (
        "phi3",
        rope("longrope", partial_rotary_factor=0.75, **FACTORS)
        | {"original_max_position_embeddings": 256},
    ),
    "granite": ("granite", GRANITE),
    "granite_moe": ("granitemoe", GRANITE),
    "granite_shared": ("granitemoeshared", GRANITE),
    "granite_hybrid": ("granitemoehybrid", HYBRID),
    "granite_hybrid_dense": (
        "granitemoehybrid",
        HYBRID | {"num_local_experts": 0, "num_experts_per_tok": 0},
    ),
    "gpt_oss": ("gpt_oss", yarn(truncate=False) | {"intermediate_size": 320}),
    "deepseek_v2": (
        "deepseek_v2",
        LATENT | yarn(mscale=0.707, mscale_all_dim=0.707) | {"q_lora_rank": None},
    ),
    "deepseek_v3": ("deepseek_v3", LATENT | {"q_lora_rank": 256, "n_group": 2, "topk_group": 1}),
}


def with_tensors(source, target, tensors):
    shutil.copytree(source, target)
    save_file(tensors, target / "model.safetensors", metadata={"format": "pt"})
    return target


def upcycle(model):
    """Makes the experts related, as those grown from one dense layer are.

    Rounding tips a near tie in the router at a few positions. Between unrelated experts, those
    would decide the mean divergence.
    """
    for weight in model.parameters():
        if weight.ndim == 3 and len(weight) == SIZES["num_experts"]:
            weight.data = 0.2 * weight.data + 0.98 * weight.data[0].flip(-1)


def save(folder, name):
    """Also saves a twin whose matrices count their own weights, to show where each one goes."""
    model_type, settings = CASES[name]
    fields = small.small_config(model_type).to_dict()
    sizes = {key: size for key, size in SIZES.items() if key in fields}
    model = small.quantizable(model_type, **sizes | settings)
    upcycle(model)
    model.bfloat16().float().save_pretrained(folder / name)
    config = json.loads((folder / name / "config.json").read_text())
    if "hybrid" in name:  # As published.
        config["layer_types"] = ["mamba", "attention"]
    (folder / name / "config.json").write_text(json.dumps(config))
    if name.startswith(
        ("gemma3", "gemma4")
    ):  # The converter cuts the embedding to the tokenizer's size.
        sized = {"model": {"vocab": [0] * SIZES["vocab_size"]}, "added_tokens": []}
        (folder / name / "tokenizer.json").write_text(json.dumps(sized))
    tensors, first = load_file(folder / name / "model.safetensors"), 0
    for key, each in tensors.items():
        tensors[key] = torch.arange(first, first + each.numel()).view(each.shape).float()
        first += each.numel()
    assert first < 2**24
    return folder / name, with_tensors(folder / name, folder / f"{name}-places", tensors)


@pytest.fixture(scope="module")
def converted(tmp_path_factory, request):
    folder = tmp_path_factory.mktemp("families")
    chosen = {
        item.callspec.params["name"]
        for item in request.session.items
        if item.module is request.module
    }
    models = [each for name in chosen for each in save(folder, name)]
    command = [
        sys.executable,
        Path(__file__).with_name("converter.py"),
        llama_build.source(),
        *models,
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return folder


def quantized(folder, name, target):
    """The file, and the checkpoint with the weights that the `gguf` package reads from it."""
    file, kind = target / "model.gguf", "MXFP4_MOE" if name == "gpt_oss" else "Q4_K_M"
    command = [llama_build.binaries() / "llama-quantize"]
    if name == "deepseek_v2":  # llama.cpp does without this key only at the Lite model's depth.
        command += ["--override-kv", "deepseek2.attention.q_lora_rank=int:0"]
    command += [folder / f"{name}.gguf", file, kind]
    subprocess.run(command, check=True, capture_output=True)
    tensors = load_file(folder / name / "model.safetensors")
    values = torch.cat([each.flatten() for each in tensors.values()])
    places = {
        each.name: each.data for each in gguf.GGUFReader(folder / f"{name}-places.gguf").tensors
    }
    for each in gguf.GGUFReader(file).tensors:
        if each.tensor_type != gguf.GGMLQuantizationType.F32:
            own = torch.tensor(places[each.name]).flatten().long()
            values[own] = torch.tensor(gguf.dequantize(each.data, each.tensor_type)).flatten()
    parts = values.split([each.numel() for each in tensors.values()])
    plain = {
        key: part.view(each.shape).clone()
        for (key, each), part in zip(tensors.items(), parts, strict=True)
    }
    return str(file), with_tensors(folder / name, target / "plain", plain)


def packed_bytes(worker):
    weights = [
        w.packed.data if hasattr(w, "packed") else w for w in worker.get_model().parameters()
    ]
    views = {w.untyped_storage() for w in weights if not w.is_contiguous()}
    own = {w.data_ptr(): w.nbytes for w in weights if w.untyped_storage() not in views}
    return sum(own.values()) + sum(storage.nbytes() for storage in views)


@pytest.mark.parametrize("name", CASES)
def test_a_quantized_file_gives_the_answers_of_its_weights(
    converted, name, tmp_path, record_property
):
    file, plain = quantized(converted, name, tmp_path)
    with engine(file, **OPTIONS) as llm:
        record_property("kl", divergence := small.divergence(llm, plain).item())
        assert divergence < small.MOST_KL
        assert small.divergence(llm, converted / name) > 3 * divergence
        assert llm.model_config.model_impl == "auto", "vLLM's definition rejected the config"
        assert small.native_share(llm) > 0.9
        assert sum(llm.collective_rpc(packed_bytes)) < 1.1 * Path(file).stat().st_size


@two_cpus
@pytest.mark.parametrize("name", ["llama", "qwen3_5_moe", "gpt_oss"])
def test_two_ranks_cut_through_blocks(converted, name, tmp_path):
    file, plain = quantized(converted, name, tmp_path)
    with engine(file, **OPTIONS, tensor_parallel_size=2) as llm:
        assert small.divergence(llm, plain) < small.MOST_KL
