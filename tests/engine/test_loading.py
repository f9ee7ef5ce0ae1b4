"""How weights get from a checkpoint into memory, and what is said of a bad checkpoint."""

import importlib
import re
from collections import defaultdict
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import Qwen2Config, Qwen2ForCausalLM

from cpu_backend.errors import Refusal
from cpu_backend.kernels import linear
from cpu_backend.plugin.config.memory_plan import MemoryPlan
from tests.engine.support import (
    SMOL,
    engine,
    errors,
    generate,
    reference_logprobs,
    tiny_model,
    token_prompts,
)

DOWN = "model.layers.1.mlp.down_proj.weight"


def edited_model(directory, edit, **config):
    model = tiny_model(directory, "qwen3", **config)
    weights = load_file(directory / "model.safetensors")
    edit(weights)
    save_file(weights, directory / "model.safetensors", metadata={"format": "pt"})
    return model


def setting(name, value):
    return lambda weights: weights[name].view(-1)[5].fill_(value)


def without(name):
    return lambda weights: weights.pop(name)


def as_float8(weights):
    weights[DOWN] = weights[DOWN].to(torch.float8_e4m3fn)


@pytest.mark.parametrize(
    ("edit", "quantization", "message"),
    [
        (setting(DOWN, torch.nan), "cpu_int4", "layers.1.mlp.down_proj.weight holds NaN or inf"),
        (setting("lm_head.weight", -torch.inf), "cpu_int8", "lm_head.weight holds NaN or inf"),
        (setting("model.norm.weight", torch.nan), None, "model.norm.weight holds NaN or inf"),
        (without(DOWN), None, "lacks all or part of model.layers.1.mlp.down_proj"),
        (without(DOWN.replace("down", "up")), None, "lacks.*gate_up_proj"),
        (without("model.norm.weight"), "cpu_int8", "lacks all or part of model.norm"),
        (as_float8, "cpu_int4", "float8_e4m3fn, so it is already quantized"),
    ],
    ids=["nan", "inf head", "nan norm", "missing", "half missing", "missing norm", "float8"],
)
def test_a_bad_checkpoint_is_refused(tmp_path, edit, quantization, message):
    model = edited_model(tmp_path, edit)
    with (
        pytest.raises((Refusal, ValueError), match=message),
        engine(model, skip_tokenizer_init=True, quantization=quantization),
    ):
        pass


@pytest.mark.parametrize("bits", [8, 4])
def test_a_quantized_model_is_transformers_on_rounded_weights(tmp_path, capfd, bits):
    """With the weights' rounding taken out, only the activations' is left: far less at 4 bits."""

    def zero(weights):
        weights[DOWN][:, :64] = 0

    def round_weights(weights):
        zero(weights)
        fused = defaultdict(list)  # vLLM joins these, and input scales belong to a whole matrix.
        for name in (name for name, weight in weights.items() if weight.ndim == 2):
            fused[re.sub(r"\b[kv]_proj", "q_proj", name.replace("up_", "gate_"))].append(name)
        for first, names in fused.items():
            names.sort(key=lambda name: (name != first, name))
            parts = [weights[name] for name in names]
            packed = linear.pack(torch.cat(parts), bits if "layers" in first else 8)
            rounded = linear.unpack(packed, torch.float32).split([len(part) for part in parts])
            weights.update(zip(names, map(torch.clone, rounded), strict=True))

    model = edited_model(tmp_path / "plain", zero, intermediate_size=203)
    rounded = edited_model(tmp_path / "rounded", round_weights, intermediate_size=203)
    with engine(model, skip_tokenizer_init=True, quantization=f"cpu_int{bits}") as llm:
        generations = generate(llm, token_prompts([3, 40]))
        (stats,) = llm.collective_rpc("weight_stats")
    assert errors(generations, reference_logprobs(rounded, generations)).mean() < 0.03
    assert stats["streamed_bytes"] < stats["multiply_adds"] * (bits + 4) / 8
    assert f"Quantizing to {bits} bits: 100%" in capfd.readouterr().err


@pytest.mark.parametrize(("quantization", "share"), [(None, 1.0), ("cpu_int4", 0.4)])
def test_only_the_packed_weights_stay_in_memory(quantization, share):
    def private_bytes():
        memory = psutil.Process().memory_info()
        return memory.rss - memory.shared

    checkpoint, slack = 270e6, 150e6
    importlib.import_module("vllm.model_executor.models.transformers")
    importlib.import_module("cpu_backend.plugin.worker")
    before = private_bytes()
    with engine(
        SMOL, skip_tokenizer_init=True, quantization=quantization, kv_cache_memory_bytes=1 << 30
    ):
        assert private_bytes() - before < share * checkpoint + slack


def resident_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


@pytest.mark.parametrize(
    "scheme", ["gptq", *(pytest.param(s, marks=pytest.mark.full) for s in ("awq", "fp8"))]
)
def test_a_quantized_checkpoint_loads_in_its_packed_size_and_two_tensors(
    tmp_path, monkeypatch, scheme
):
    from cpu_backend.plugin.server import footprint
    from cpu_backend.plugin.worker import CPUWorker

    peaks, load = [], CPUWorker.load_model

    def load_and_measure(worker):
        footprint.trim_heap()  # What writing the checkpoint has freed would hide the peak.
        Path("/proc/self/clear_refs").write_text("5")  # This resets the high-water mark.
        idle = resident_bytes("VmRSS")
        load(worker)
        peaks.append(resident_bytes("VmHWM") - idle)

    monkeypatch.setattr(CPUWorker, "load_model", load_and_measure)
    for layers in (1, 10):  # The first start imports what loading needs.
        largest = random_quantized(tmp_path / str(layers), scheme, layers)
        with engine(str(tmp_path / str(layers)), skip_tokenizer_init=True) as llm:
            (stats,) = llm.collective_rpc("weight_stats")
            planned = MemoryPlan.read(llm.llm_engine.vllm_config).demand
    assert planned.weights == pytest.approx(stats["held_bytes"], rel=0.03)
    assert stats["held_bytes"] > 4 * largest
    assert stats["held_bytes"] / 2 < peaks[-1] <= stats["held_bytes"] + 2 * largest


def random_quantized(folder, scheme, layers, hidden=1024, vocabulary=12288):
    """Writes a checkpoint with random codes, and returns the bytes of its largest tensor."""
    sizes = {"hidden_size": hidden, "intermediate_size": 4 * hidden, "num_attention_heads": 8}
    config = Qwen2Config(
        vocab_size=vocabulary, num_hidden_layers=layers, num_key_value_heads=8, **sizes
    )
    config.architectures, config.dtype = ["Qwen2ForCausalLM"], "float16"
    with torch.device("meta"):
        shapes = {name: t.shape for name, t in Qwen2ForCausalLM(config).state_dict().items()}
    config.quantization_config = {"quant_method": scheme, "bits": 8 if scheme == "fp8" else 4}
    config.save_pretrained(folder)
    tensors, words = {}, partial(torch.randint, 2**31, dtype=torch.int32)
    for name, shape in shapes.items():
        layer = name.removesuffix(".weight")
        if not layer.endswith("proj"):
            tensors[name] = torch.rand(shape, dtype=torch.float16)
        elif scheme == "fp8":
            tensors[name] = torch.randint(100, shape, dtype=torch.uint8).view(torch.float8_e4m3fn)
            tensors[f"{name}_scale"] = torch.tensor(1e-4)
        else:
            outputs, inputs = shape
            packed = (inputs // 8, outputs) if scheme == "gptq" else (inputs, outputs // 8)
            tensors[f"{layer}.qweight"] = words(packed)
            tensors[f"{layer}.qzeros"] = words((inputs // 128, outputs // 8))
            tensors[f"{layer}.scales"] = torch.full((inputs // 128, outputs), 1e-3).half()
    save_file(tensors, folder / "model.safetensors")
    return max(tensor.nbytes for tensor in tensors.values())


def test_each_matrix_is_packed_before_the_next_is_read(tmp_path):
    """Loading a model too large for memory in 16 bits depends on it."""
    from vllm.model_executor.layers.linear import LinearBase

    layers, resident = [], []
    pack = linear.pack

    def watch(parent, name, module):
        if isinstance(module, LinearBase):
            layers.append(module)

    def count_and_pack(*args):
        resident.append(sum(bool(layer.weight.any()) for layer in layers))
        return pack(*args)

    model = tiny_model(tmp_path, "qwen3")
    with (
        torch.nn.modules.module.register_module_module_registration_hook(watch),
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setattr(linear, "pack", count_and_pack)
        with engine(model, skip_tokenizer_init=True, quantization="cpu_int4"):
            pass
    assert len(layers) == 8
    assert max(resident) <= 2  # A checkpoint may put one matrix between the parts of another.


@pytest.mark.parametrize("repeated", [False, True], ids=["tied", "tied but stored twice"])
def test_a_tied_head_is_held_once(tmp_path, repeated):
    def edit(weights):
        if repeated:
            weights["lm_head.weight"] = weights["model.embed_tokens.weight"].clone()

    model = edited_model(tmp_path, edit, tie_word_embeddings=True, vocab_size=4096)
    table = 4096 * 96
    blocks = 2 * 96 * (192 + 96 + 400 + 200)
    with engine(model, skip_tokenizer_init=True) as llm:
        (stats,) = llm.collective_rpc("weight_stats")
        generations = generate(llm, token_prompts([9]))
    assert errors(generations, reference_logprobs(model, generations)).max() < 1e-3
    assert stats["head_multiply_adds"] == table
    assert stats["multiply_adds"] == table + blocks
    assert 1 <= stats["streamed_bytes"] / (4 * (table + blocks)) < 1.1
    assert stats["streamed_bytes"] < stats["held_bytes"] < 1.01 * stats["streamed_bytes"]


@pytest.mark.full
def test_dummy_weights_load(tmp_path):
    model = tiny_model(tmp_path, "qwen3")
    (tmp_path / "model.safetensors").unlink()
    with engine(model, skip_tokenizer_init=True, load_format="dummy") as llm:
        (generation,) = generate(llm, token_prompts([5]))
    assert all(-20 < logprob < 0 for logprob in generation.logprobs)


def test_a_table_with_too_many_rows_is_refused_with_both_sizes(tmp_path):
    def edit(weights):
        weights["model.embed_tokens.weight"] = torch.ones(515, 96)

    model = edited_model(tmp_path, edit, vocab_size=512)
    message = r"model\.embed_tokens\.weight \[515, 96\].*\[512, 96\]"
    with pytest.raises(Refusal, match=message), engine(model, skip_tokenizer_init=True):
        pass
