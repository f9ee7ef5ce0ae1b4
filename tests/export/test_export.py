"""`cpu-backend export`, and the format that it writes."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from scipy.linalg import hadamard
from transformers import AutoModelForCausalLM

from cpu_backend.cli.main import main
from cpu_backend.errors import Refusal
from cpu_backend.kernels import formats, linear, portable_codes, repack
from cpu_backend.plugin.quantization import exported
from cpu_backend.plugin.quantization.scheme import read_scheme
from tests.engine import servers
from tests.engine.support import SMOL, engine, generate, two_cpus
from tests.kernels.support import variant  # noqa: F401
from tests.models import small

full = pytest.mark.full
FORMAT_1 = Path(__file__).with_name("format1")
FORMAT_2 = Path(__file__).with_name("format2")
OPTIONS = {**small.OPTIONS, "max_logprobs": -1}


def export(model, folder, quantization="cpu_int4", launcher=()):
    command = [
        sys.executable,
        "-m",
        "cpu_backend.cli",
        "export",
        model,
        folder,
        "--quantization",
        quantization,
    ]
    return subprocess.run([*launcher, *command], capture_output=True, text=True)


def nibbles(octets):
    return torch.stack([octets % 16, octets // 16], -1).flatten(-2)


def format_1(codes, is_int4, tags, output_scales, input_scales):
    inputs = input_scales.shape[-1]
    tags = (tags.long() % 2**16).repeat_interleave(32 if is_int4 else 64, -1)[..., :inputs]
    steps = nibbles(codes)[..., :inputs] - tags % 64 / 4 if is_int4 else (codes + 128) % 256 - 128
    scales = (1 + tags % 4096 / 4096) * 2.0 ** (tags // 4096 - 15)
    return output_scales[..., None] * input_scales[..., None, :] * scales * steps


def format_2(codes, is_int4, tags, scales, input_scales):
    """By the formula in docs/formats.md."""
    steps = nibbles(codes) - 8 if is_int4 else (codes + 128) % 256 - 128
    k = torch.arange(width := steps.shape[-1])
    if is_int4:
        tags = nibbles(tags.long())[..., k // 32 * 2 + k // 2 % 2]
        steps *= torch.tensor([7, 8, 9, 10, 11, 12, 13, 15])[tags % 8] * (1 - tags // 8 * 2)
    sizes = [256] * (width // 256) + [64] * (width % 256 // 64)
    rotation = torch.block_diag(*(torch.tensor(hadamard(n) / n**0.5) for n in sizes))
    values = (steps * scales.double()[..., k // 256]) @ rotation
    return (values[..., : input_scales.shape[-1]] * input_scales[..., None, :]).float()


def as_documented(tensors):
    weights = dict(tensors)
    for name in [name for name in tensors if "_codes" in name]:
        weight, _, kind = name.rpartition(".")
        codes = weights.pop(name).long()
        own = [each for each in weights if each.startswith(f"{weight}.")]
        parts = {each.rpartition(".")[2]: weights.pop(each) for each in own}
        values = (format_2 if "scales" in parts else format_1)(codes, "int4" in kind, **parts)
        weights[weight] = values.mT.contiguous() if kind.endswith("_transposed") else values
    return weights


def dequantized(folder, target):
    config = json.loads((folder / "config.json").read_text())
    del config["quantization_config"]
    target.mkdir()
    (target / "config.json").write_text(json.dumps(config))
    tensors = {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}
    save_file(as_documented(tensors), target / "model.safetensors", metadata={"format": "pt"})
    return target


@pytest.mark.parametrize("kind", [formats.INT8, formats.INT4], ids=lambda kind: kind.name)
@pytest.mark.usefixtures("variant")
def test_codes_leave_and_return_unchanged(kind):
    held = linear.pack(torch.randn(70, 603) * torch.rand(603), kind.bits)
    (part,), values = held.parts(), linear.unpack(held, torch.float32)
    codes = portable_codes.export_rows(part.stack[0], part.matrix, kind, range(5, 70))
    tensors = exported.parts_of("w", codes, kind, is_transposed=False)
    torch.testing.assert_close(as_documented(tensors)["w"], values[5:], atol=1e-6, rtol=0)
    ((_, weight),) = exported.join(tensors.items(), 2, torch.float32, lambda _: None)
    for cut, layout in (
        (slice(None), kind.name),
        (slice(256, 512), kind.name),
        (slice(256, None), kind.name),
        (slice(0, 200), kind.name),
        (slice(0, 130), f"{kind.name}/0/256"),
        (slice(301, None), f"{kind.name}/0/384"),
        (slice(250, 260), "float32"),
    ):
        own = weight[:, cut]
        again, _ = repack.pack(own.sources, own.row_index, torch.zeros(own.shape))
        assert again.layout == layout
        assert torch.equal(linear.unpack(again, torch.float32), values[5:, cut])
        x = torch.randn(9, own.shape[1])
        exact = x @ values[5:, cut].T
        assert (linear.linear(x, again) - exact).std() < 0.02 * exact.std()


@pytest.mark.parametrize(
    ("folder", "ranks"),
    [
        (FORMAT_2, 1),
        pytest.param(FORMAT_1, 1, marks=full),
        *(pytest.param(each, 2, marks=[full, two_cpus]) for each in (FORMAT_1, FORMAT_2)),
    ],
)
def test_every_format_is_served(tmp_path, folder, ranks):
    with engine(str(folder), **OPTIONS, tensor_parallel_size=ranks) as llm:
        assert small.divergence(llm, dequantized(folder, tmp_path / "plain")) < small.MOST_KL


def test_format_1_keeps_its_values():
    tensors = load_file(FORMAT_1 / "model-00001.safetensors")
    expected = as_documented(tensors)
    weights = dict(exported.join(tensors.items(), 1, torch.float32, lambda _: None))
    assert weights.keys() == expected.keys()
    for name, weight in weights.items():
        torch.testing.assert_close(weight * 1, expected[name])


@pytest.mark.parametrize(
    ("model_type", "quantization"),
    [
        ("qwen3_moe", "cpu_int4"),
        *(
            pytest.param(each, "cpu_int4", marks=full)
            for each in ("gpt_oss", "deepseek_v3", "qwen3_5_text")
        ),
        *(
            pytest.param(each, "cpu_int8", marks=full)
            for each in ("gpt2", "granitemoehybrid", "phi3")
        ),
    ],
)
def test_an_export_gives_the_bits_of_quantizing_while_loading(tmp_path, model_type, quantization):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(small.small_config(model_type, vocab_size=500))
    small.sharpen(model)
    model.bfloat16().save_pretrained(source := tmp_path / "source")
    done = export(source, target := tmp_path / "new" / "a model", quantization)
    assert done.returncode == 0, done.stderr
    sizes = [sum(file.stat().st_size for file in each.iterdir()) for each in (source, target)]
    assert sizes[1] < sizes[0] * (0.62 if quantization == "cpu_int8" else 0.45)
    with engine(str(source), **small.OPTIONS, quantization=quantization) as llm:
        expected = generate(llm, small.PROMPTS)
    shutil.rmtree(source)
    with engine(str(target), **small.OPTIONS) as llm:
        assert generate(llm, small.PROMPTS) == expected


@full
def test_a_chat_model_is_served_by_another_variant_without_the_hub(tmp_path):
    folder = tmp_path / "smol"
    assert export(SMOL, folder).returncode == 0
    env = {"HF_HOME": str(tmp_path / "empty"), "HF_HUB_OFFLINE": "1", "CPU_BACKEND_ISA": "generic"}
    messages = [{"role": "user", "content": "What is the capital of France? Answer in one word."}]
    with servers.server(str(folder), env=env) as server:
        answer = server.client().chat.completions.create(
            model=str(folder), messages=messages, temperature=0, max_tokens=64
        )
    assert "Paris" in answer.choices[0].message.content
    assert answer.choices[0].finish_reason == "stop"


@full
def test_an_embedder_keeps_its_pooling(tmp_path):
    model, vectors = "sentence-transformers/all-MiniLM-L6-v2", []
    for name, options in ((model, {"quantization": "cpu_int8"}), (str(tmp_path / "m"), {})):
        assert name == model or export(model, name, "cpu_int8").returncode == 0
        with engine(name, max_model_len=128, **options) as llm:
            vectors.append(llm.embed("A small cat.", use_tqdm=False)[0].outputs.embedding)
    assert vectors[0] == vectors[1]


@full
def test_a_failure_leaves_nothing(tmp_path):
    model = small.small_model(tmp_path / "source", "qwen3")
    done = export(model, tmp_path / "target", launcher=("prlimit", "--fsize=100000"))
    assert done.returncode == 1
    assert "target was not written" in done.stderr.splitlines()[-1]
    assert os.listdir(tmp_path) == ["source"]
    assert "export already" in export(FORMAT_1, tmp_path / "target").stderr


@pytest.mark.parametrize("name", [".", "file", "file/inside"])
def test_nothing_is_overwritten(tmp_path, capsys, name):
    (tmp_path / "file").write_text("mine")
    assert main(["export", "some/model", str(tmp_path / name), "--quantization", "CPU_INT4"]) == 1
    assert "Name a" in capsys.readouterr().err
    assert (tmp_path / "file").read_text() == "mine"


def test_a_later_version_and_a_damaged_tensor_are_refused():
    with pytest.raises(Refusal, match=r"format version 3.*Upgrade"):
        read_scheme({"quant_method": "cpu_int4", "format_version": 3})
    tensors = load_file(FORMAT_2 / "model-00001.safetensors")
    del tensors["model.embed_tokens.weight.scales"]
    with pytest.raises(Refusal, match=r"embed_tokens\.weight in this export are missing"):
        list(exported.join(tensors.items(), 2, torch.float32, lambda _: None))


@full
def test_the_servers_config_file_names_the_model_and_format(tmp_path, capsys):
    model, file = small.small_model(tmp_path / "model", "qwen3"), tmp_path / "server.yaml"
    file.write_text(f"model: {model}\nquantization: CPU_INT8\nport: 9000\n")
    command = [
        sys.executable,
        "-m",
        "cpu_backend.cli",
        "export",
        "--config",
        file,
        tmp_path / "out",
    ]
    assert "of cpu_int8 weights" in subprocess.check_output(command, text=True)
    file.write_text(f"model: {model}\nquantization: fp8\n")
    with pytest.raises(SystemExit):
        main(["export", str(tmp_path / "other"), f"--config={file}"])
    assert "must be cpu_int8 or cpu_int4" in capsys.readouterr().err
