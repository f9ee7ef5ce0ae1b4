"""Quantized checkpoints, against transformers on the weights that their own tools read."""

import json
import re
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from cpu_backend.errors import Refusal
from cpu_backend.kernels import linear, repack
from cpu_backend.plugin.quantization import readers
from cpu_backend.plugin.quantization.readers import Target
from cpu_backend.plugin.quantization.scheme import read_scheme
from cpu_backend.plugin.quantization.tensor import QuantizedTensor
from tests.engine.support import engine, generate
from tests.models import small

full = pytest.mark.full
SCHEMES = {
    "gptq-4-128-sym": "grid4/128/0",
    "gptq-4-32": "grid4/32/0",
    "gptq-4-64-ordered": "grid4/64/256",
    "gptq-8-row": "grid8/256/0",
    "gptq-8-128-sym-ordered": "grid8/128/256",
    "auto_round:gptqmodel-4-32": "grid4/32/0",
    "auto_round:auto_gptq-4-32": "grid4/32/0",
    "auto_round-4-32": "grid4/32/0",
    "awq-4-128": "grid4/128/0",
    "W4A16": "grid4/128/0",
    "W4A16_ASYM": "grid4/128/0",
    "W8A16": "grid8/(128|256)/0",
    "W8A8": "grid8/256/0",
    "FP8": "float8/128/0",
    "FP8_DYNAMIC": "float8/128/0",
    "FP8_BLOCK": "float8/128/0",
    "MXFP4A16": "mxfp4",
    "NVFP4": "nvfp4",
}
OF_EXPERTS = ["gptq-4-64-ordered", "awq-4-128", "W4A16", "W8A8", "FP8_BLOCK", "NVFP4"]
SIZES = {"hidden_size": 256, "intermediate_size": 384, "head_dim": 64, "num_hidden_layers": 2}
OPTIONS = {**small.OPTIONS, "max_logprobs": -1}


def published(folder, model_type, schemes, **sizes):
    """The source's weights are 16-bit values, so that the tools write scales of 16 bits."""
    source = folder / "source"
    small.quantizable(model_type, **SIZES, **sizes).half().save_pretrained(source)
    command = [sys.executable, "-m", "benchmarks.publishing", source, folder, *schemes]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert done.returncode == 0, done.stderr
    return folder


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return published(tmp_path_factory.mktemp("dense"), "qwen3", SCHEMES)


@pytest.fixture(scope="module")
def sparse(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sparse")
    return published(folder, "qwen3_moe", OF_EXPERTS, moe_intermediate_size=256)


def formats(worker):
    weights = worker.get_model().named_parameters()
    return {
        w.packed.layout for name, w in weights if re.search(r"(proj\.|experts.w.*)weight", name)
    }


@pytest.mark.parametrize("name", SCHEMES)
def test_the_values_are_unchanged(dense, name):
    config = json.loads((dense / name / "config.json").read_text())["quantization_config"]
    tensors = load_file(dense / name / "model.safetensors").items()
    read = dict(readers.join_quantized(tensors, read_scheme(config), Target(torch.float32)))
    expected = load_file(dense / f"{name}.plain" / "model.safetensors")
    assert read.keys() == expected.keys()
    quantized = {key: weight for key, weight in read.items() if isinstance(weight, QuantizedTensor)}
    assert len(quantized) == 14
    for key, weight in quantized.items():
        packed, _ = repack.pack(weight.sources, weight.row_index, torch.zeros(weight.shape))
        held = linear.unpack(packed, torch.float32)
        assert torch.equal(held, weight.dequantized())
        # The tool rounds NVFP4's values to bfloat16, and divides where we multiply.
        rounding = 2**-8 if name == "NVFP4" else 0
        theirs = expected[key]
        torch.testing.assert_close(
            held if rounding else held.to(theirs.dtype),
            theirs,
            rtol=rounding,
            atol=0,
            check_dtype=False,
        )
        if "q_proj" in key:
            assert re.fullmatch(SCHEMES[name], packed.layout)


@pytest.mark.parametrize(
    "name", [pytest.param(each, marks=[] if each == "FP8_BLOCK" else full) for each in SCHEMES]
)
def test_dense_models(dense, name):
    with engine(str(dense / name), **OPTIONS) as llm:
        assert small.native_share(llm) == 1
        assert small.divergence(llm, dense / f"{name}.plain") < small.MOST_KL
        # The source is far enough away that running its weights would have failed.
        assert "-4-" not in name or small.divergence(llm, dense / "source") > 5 * small.MOST_KL


@full
@pytest.mark.parametrize("name", OF_EXPERTS)
def test_experts(sparse, name):
    with engine(str(sparse / name), **OPTIONS) as llm:
        (held,) = llm.collective_rpc(formats)
        assert all(each.startswith(SCHEMES[name][:5]) for each in held)
        assert small.divergence(llm, sparse / f"{name}.plain") < small.MOST_KL


@full
@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("dense", "gptq-4-64-ordered"),
        ("dense", "FP8_BLOCK"),
        ("dense", "NVFP4"),
        ("sparse", "awq-4-128"),
    ],
)
def test_two_ranks_cut_through_groups(request, kind, name):
    folder = request.getfixturevalue(kind)
    with engine(str(folder / name), **OPTIONS, tensor_parallel_size=2) as llm:
        held = set.union(*llm.collective_rpc(formats))
        assert all(each.startswith(SCHEMES[name][:5]) for each in held)
        assert small.divergence(llm, folder / f"{name}.plain") < small.MOST_KL


def test_a_second_start_comes_from_the_store(dense, tmp_path, monkeypatch):
    name = "gptq-4-64-ordered"
    model = shutil.copytree(dense / name, tmp_path / name)
    with engine(str(model), **OPTIONS, quantization="gptq") as llm:
        assert small.divergence(llm, dense / f"{name}.plain") < small.MOST_KL
        cold = generate(llm, small.PROMPTS[:2])
    monkeypatch.delattr(readers, "join_quantized")
    with engine(str(model), **OPTIONS) as llm:
        assert generate(llm, small.PROMPTS[:2]) == cold


def edited(folder, name, target, edit):
    shutil.copytree(folder / name, target)
    tensors = load_file(target / "model.safetensors")
    edit(tensors)
    save_file(tensors, target / "model.safetensors", metadata={"format": "pt"})
    return str(target)


@pytest.mark.parametrize(
    "by", ["row", *(pytest.param(by, marks=full) for by in ("tensor", "block"))]
)
def test_fp8_scales_may_be_divisors(dense, tmp_path, by):
    """GPTQModel stores the factor that took a band's largest weight to 448."""

    def quantize(tensors, undo):
        for key in [key for key in tensors if key.endswith("proj.weight")]:
            weight = tensors[key].float()
            band = {"row": (1, weight.shape[1]), "tensor": weight.shape, "block": (64, 64)}[by]
            factors = 448 / torch.nn.functional.max_pool2d(weight.abs()[None], list(band))[0]
            spread = torch.kron(factors, torch.ones(*band))
            codes = (weight * spread).clamp(-448, 448).to(torch.float8_e4m3fn)
            tensors[key] = codes.float() / spread if undo else codes
            if not undo:
                tensors[f"{key}_scale_inv"] = factors.squeeze()

    plain = edited(dense, "source", tmp_path / "plain", partial(quantize, undo=True))
    model = edited(dense, "source", tmp_path / "model", partial(quantize, undo=False))
    scheme = {
        "quant_method": "fp8",
        "method": "fp8",
        "bits": 8,
        "group_size": -1,
        "lm_head": False,
        **dict.fromkeys(("format", "checkpoint_format"), "float8_e4m3fn"),
        "weight_scale_method": by,
        "weight_scale_semantics": "inverse",
        "pack_dtype": "int32",
        "weight_block_size": [64, 64] if by == "block" else None,
    }
    with engine(reconfigured(model, quantization_config=scheme), **OPTIONS) as llm:
        assert small.divergence(llm, plain) < small.MOST_KL


@pytest.mark.parametrize("part", ["pre_quant_scale", "bias"])
def test_a_part_that_is_not_read_is_refused(dense, tmp_path, part):
    name = f"model.layers.0.mlp.down_proj.{part}"
    model = edited(dense, "awq-4-128", tmp_path / "m", lambda t: t.update({name: torch.ones(256)}))
    with pytest.raises(Refusal, match=name), engine(model, **OPTIONS):
        pass


@full
def test_a_fused_layer_may_be_quantized_in_part(dense, tmp_path, monkeypatch):
    layer, plain = "model.layers.0.self_attn.k_proj.", dense / "W4A16.plain"

    def restore(tensors):
        for key in [key for key in tensors if key.startswith(layer)]:
            del tensors[key]
        tensors[f"{layer}weight"] = load_file(plain / "model.safetensors")[f"{layer}weight"]

    with engine(edited(dense, "W4A16", tmp_path / "model", restore), **OPTIONS) as llm:
        segments = "grid4/128/0:256+float16:128+grid4/128/0:128"
        assert llm.collective_rpc(formats) == [{segments, "grid4/128/0"}]
        assert small.divergence(llm, plain) < small.MOST_KL
        cold = generate(llm, small.PROMPTS[:2])
    monkeypatch.delattr(readers, "join_quantized")
    with engine(str(tmp_path / "model"), **OPTIONS) as llm:
        assert generate(llm, small.PROMPTS[:2]) == cold


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda parts: parts.pop("a.scales"), "lacks 'scales'"),
        (lambda parts: parts["a.scales"].fill_(torch.inf), "not all finite"),
        (lambda parts: parts["a.g_idx"].fill_(99), "out of bounds"),
        (lambda parts: parts.update({"a.qzeros": parts["a.qzeros"][:, :5]}), "neither 4 nor 8"),
        (lambda parts: parts.update({"a.weight_scale": torch.ones(1)}), "also has weight_scale"),
    ],
    ids=["no scales", "infinite scales", "bad groups", "bad width", "foreign part"],
)
def test_a_damaged_layer_is_refused(dense, edit, message):
    tensors, layer = load_file(dense / "gptq-4-32/model.safetensors"), "model.layers.0.mlp.up_proj"
    parts = {key.replace(layer, "a"): each for key, each in tensors.items() if layer in key}
    edit(parts)
    scheme = read_scheme({"quant_method": "gptq", "bits": 4, "group_size": 32})
    with pytest.raises(Refusal, match=f"a cannot be read as gptq: .*{message}.*complete"):
        list(readers.join_quantized(parts.items(), scheme, Target(torch.float16)))


def reconfigured(model, **settings):
    file = Path(model, "config.json")
    config = json.loads(file.read_text()) | settings
    file.write_text(json.dumps({key: each for key, each in config.items() if each is not None}))
    return model


@pytest.mark.parametrize(
    ("name", "file", "settings"),
    [
        ("gptq-4-32", "quantize_config.json", {"bits": 4, "group_size": 32, "desc_act": False}),
        pytest.param(
            "awq-4-128",
            "quant_config.json",
            {"w_bit": 4, "q_group_size": 128, "zero_point": True, "version": "GEMM"},
            marks=full,
        ),
    ],
)
def test_the_settings_may_lie_in_a_file_of_their_own(dense, tmp_path, name, file, settings):
    model = reconfigured(shutil.copytree(dense / name, tmp_path / name), quantization_config=None)
    (model / file).write_text(json.dumps(settings))
    with engine(str(model), **OPTIONS) as llm:
        assert small.divergence(llm, dense / f"{name}.plain") < small.MOST_KL


@full
def test_nvfp4_as_modelopt_names_it(dense, tmp_path):
    def rename(tensors):
        for layer in [key.removesuffix("_packed") for key in tensors if key.endswith("_packed")]:
            tensors[layer] = tensors.pop(f"{layer}_packed")
            tensors[f"{layer}_scale_2"] = 1 / tensors.pop(f"{layer}_global_scale")[0]

    model = reconfigured(edited(dense, "NVFP4", tmp_path / "m", rename), quantization_config=None)
    settings = {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8", "group_size": 16}
    stated = {"producer": {"name": "modelopt"}, "quantization": settings}
    Path(model, "hf_quant_config.json").write_text(json.dumps(stated))
    with engine(model, **OPTIONS) as llm:
        assert llm.collective_rpc(formats) == [{"nvfp4"}]
        assert small.divergence(llm, dense / "NVFP4.plain") < small.MOST_KL


@pytest.mark.parametrize("inputs_first", [False, True])
@full
def test_fp8_experts_may_be_stacked_and_have_static_scales(sparse, inputs_first):
    tensors, prefix = (
        load_file(sparse / "FP8_BLOCK/model.safetensors"),
        "model.layers.0.mlp.experts",
    )
    plain = load_file(sparse / "FP8_BLOCK.plain/model.safetensors")

    def stacked(source, parts, ending):
        stack = torch.stack(
            [
                torch.cat([source[f"{prefix}.{e}.{p}_proj.{ending}"] for p in parts])
                for e in range(8)
            ]
        )
        return stack.mT.contiguous() if inputs_first else stack

    stored, expected = {}, {}
    for parts in (["gate", "up"], ["down"]):
        name = f"{prefix}.{'_'.join(parts)}_proj"
        stored[name], expected[name] = (stacked(each, parts, "weight") for each in (tensors, plain))
        stored[f"{name}_scale_inv"] = stacked(tensors, parts, "weight_scale")
        stored[f"{name}_activation_scale"] = torch.ones(8)
    stored["model.layers.0.self_attn.q_proj.activation_scale"] = torch.ones(())
    settings = {
        "quant_method": "fp8",
        "activation_scheme": "static",
        "weight_block_size": [128, 128],
    }
    target = Target(torch.float16, hidden_size=256)
    read = dict(readers.join_quantized(stored.items(), read_scheme(settings), target))
    assert read.keys() == expected.keys()
    for name, weight in read.items():
        assert weight.input_dim == (1 if inputs_first else 2)
        assert torch.equal(weight.dequantized(), expected[name])


@full
def test_stacked_fp8_experts_are_served_at_their_size(sparse, tmp_path):
    def stack(tensors):
        for prefix in {key.partition(".experts.")[0] for key in tensors if ".experts." in key}:
            for parts in (["gate", "up"], ["down"]):
                for ending, new in (("weight", ""), ("weight_scale", "_scale_inv")):
                    names = [
                        [f"{prefix}.experts.{e}.{p}_proj.{ending}" for p in parts] for e in range(8)
                    ]
                    joined = [torch.cat([tensors.pop(name) for name in own]) for own in names]
                    tensors[f"{prefix}.experts.{'_'.join(parts)}_proj{new}"] = torch.stack(joined)

    with engine(edited(sparse, "FP8_BLOCK", tmp_path / "model", stack), **OPTIONS) as llm:
        assert llm.collective_rpc(formats) == [{"float8/128/0"}]
        assert small.divergence(llm, sparse / "FP8_BLOCK.plain") < small.MOST_KL


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=full)])
def test_gpt_oss_as_published(tmp_path, ranks):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    source = small.quantizable("gpt_oss", **SIZES | {"intermediate_size": 96})
    source.bfloat16().save_pretrained(tmp_path / "source")
    stored = {}

    def quantize(tensors):
        for name in [name for name in tensors if name.endswith("_proj")]:
            experts, inputs, outputs = tensors[name].shape
            blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            scales = torch.randint(118, 121, blocks.shape[:-1], dtype=torch.uint8)
            stored[name] = {f"{name}_blocks": blocks, f"{name}_scales": scales}
            tensors[name] = convert_moe_packed_tensors(blocks, scales).contiguous()

    def replace(tensors):
        for name, parts in stored.items():
            del tensors[name]
            tensors.update(parts)

    plain = edited(tmp_path, "source", tmp_path / "plain", quantize)
    settings = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]}
    model = reconfigured(
        edited(tmp_path, "source", tmp_path / "model", replace), quantization_config=settings
    )
    with engine(model, **OPTIONS, tensor_parallel_size=ranks) as llm:
        held = set.union(*llm.collective_rpc(formats))
        assert {each.partition("/")[0] for each in held} == {"bfloat16", "mxfp4"}
        assert small.divergence(llm, plain) < small.MOST_KL


def test_awq_scales_of_an_activation_are_refused_unless_they_are_ones():
    scheme, name = read_scheme({"quant_method": "awq", "bits": 4}), "h.0.mlp.act.scales"
    assert not list(readers.join_quantized([(name, torch.ones(4))], scheme, Target(torch.float16)))
    with pytest.raises(Refusal, match=f"divides an activation by {name}.*Use a GGUF"):
        list(readers.join_quantized([(name, torch.rand(4))], scheme, Target(torch.float16)))


def test_a_truncated_checkpoint_is_refused(dense, tmp_path):
    model = shutil.copytree(dense / "awq-4-128", tmp_path / "model")
    file = model / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-1000])
    with pytest.raises(Refusal, match=r"cut short.*Download"), engine(str(model), **OPTIONS):
        pass


def test_a_conv1d_layer_is_given_as_its_model_expects_it(dense):
    tensors = load_file(dense / "gptq-4-32/model.safetensors").items()
    scheme = read_scheme({"quant_method": "gptq", "bits": 4, "group_size": 32})
    name = "model.layers.0.mlp.up_proj.weight"
    read = dict(readers.join_quantized(tensors, scheme, Target(torch.float32, conv1d=True)))[name]
    expected = load_file(dense / "gptq-4-32.plain/model.safetensors")[name]
    assert torch.equal(read.dequantized().to(expected.dtype), expected.T)
