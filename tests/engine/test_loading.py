"""How weights get from a checkpoint into memory, and what is said of a bad checkpoint."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from cpu_backend.errors import Refusal
from cpu_backend.kernels import linear
from tests.engine.support import (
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


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (setting(DOWN, torch.nan), "layers.1.mlp.down_proj.weight holds NaN or infinite"),
        (setting("lm_head.weight", -torch.inf), "lm_head.weight holds NaN or infinite"),
        (setting("model.norm.weight", torch.nan), "model.norm.weight holds NaN or infinite"),
        (lambda weights: weights.pop(DOWN), "lacks all or part of model.layers.1.mlp.down_proj"),
        (lambda weights: weights.pop(DOWN.replace("down", "up")), "lacks .*gate_up_proj"),
        (
            lambda weights: weights.update({DOWN: weights[DOWN].to(torch.float8_e4m3fn)}),
            "float8_e4m3fn, so it is already quantized",
        ),
    ],
    ids=["nan", "inf in the head", "nan in a norm", "missing", "half missing", "float8"],
)
def test_a_bad_checkpoint_is_refused(tmp_path, edit, message):
    model = edited_model(tmp_path, edit)
    with (
        pytest.raises(Refusal, match=message),
        engine(model, skip_tokenizer_init=True, quantization="cpu_int4"),
    ):
        pass


@pytest.mark.compat
def test_quantizing_odd_shapes_and_zero_weights(tmp_path, capfd):
    model = edited_model(tmp_path, lambda weights: weights[DOWN].zero_(), intermediate_size=203)
    with engine(model, skip_tokenizer_init=True, quantization="cpu_int8") as llm:
        generations = generate(llm, token_prompts([3, 40]))
    assert errors(generations, reference_logprobs(model, generations)).max() < 0.1
    assert "Quantizing to 8 bits: 100%" in capfd.readouterr().err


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


@pytest.mark.compat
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
