"""Quantized checkpoints, written by the formats' own tools, and those tools' reading of them.

Run it as a program, since auto-round patches transformers: SOURCE TARGET SCHEME...
Each scheme gets TARGET/SCHEME, and its dequantized weights TARGET/SCHEME.plain.
"""

import json
import re
import shutil
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

Tensors = dict[str, torch.Tensor]
# The tensors that stand for one weight, and the weight that they stand for.
Quantized = tuple[Tensors, torch.Tensor]

_BAND = 64
_QUANTIZED = re.compile(r".*layers.*(proj|\.w\d)\.weight")


def _linear(weight: torch.Tensor) -> torch.nn.Linear:
    layer = torch.nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    layer.weight = torch.nn.Parameter(weight, requires_grad=False)
    return layer


def _rounded(weight: torch.Tensor, config: dict[str, Any]) -> tuple[Any, Any, Any]:
    """The weight on its grid, and the grid's scales and zero points: [outputs, groups]."""
    from auto_round.data_type.int import quant_tensor_asym, quant_tensor_sym

    quantize = quant_tensor_sym if config["sym"] else quant_tensor_asym
    rounded, scales, zeros = quantize(weight.float(), config["bits"], config["group_size"])
    scales = scales.reshape(len(weight), -1)
    zeros = torch.as_tensor(zeros).float().reshape(-1).expand(scales.numel()).reshape(scales.shape)
    return rounded, scales, zeros


def _gptq(config: dict[str, Any], weight: torch.Tensor) -> Quantized:
    from auto_round.export.export_to_autoround.export import dynamic_import_quant_linear_for_packing

    packing = config.get("packing_format", "auto_round:auto_gptq")
    layer_class = dynamic_import_quant_linear_for_packing(
        packing, config["bits"], config["group_size"], config["sym"]
    )
    (outputs, inputs), order = weight.shape, torch.arange(weight.shape[1])
    if config["desc_act"]:  # The order is one of inputs, so layers that share theirs share it.
        order = torch.randperm(inputs, generator=torch.Generator().manual_seed(inputs))
    rounded, scales, zeros = _rounded(weight[:, order], config)
    sizes = (config["bits"], config["group_size"], inputs, outputs)
    layer, spare = layer_class(*sizes, False, g_idx=True), layer_class(*sizes, False)
    layer.device = "cpu"
    layer.pack(_linear(rounded), scales, zeros, device="cpu")
    if config["desc_act"]:  # The packer knows no order, so it packs the codes again on a unit grid.
        codes = (rounded / scales[:, layer.g_idx] + zeros[:, layer.g_idx])[:, order.argsort()]
        spare.pack(_linear(codes), torch.ones_like(scales), 0, device="cpu")
        layer.qweight, layer.g_idx = spare.qweight, layer.g_idx[order.argsort()]
    tensors = {name: tensor.clone() for name, tensor in layer.state_dict().items()}
    # Given an order, the tool reads no more outputs at a time than there are inputs.
    parts = [tensors[name].chunk(outputs // _BAND, 1) for name in ("qweight", "qzeros", "scales")]
    layer.outfeatures, plain = _BAND, []
    for layer.qweight, layer.qzeros, layer.scales in zip(*parts, strict=True):
        plain.append(layer.float()(torch.eye(inputs)).T)
    return tensors, torch.cat(plain)


def _awq(config: dict[str, Any], weight: torch.Tensor) -> Quantized:
    from auto_round.export.export_to_awq.utils import WQLinear_GEMM, dequantize_gemm

    rounded, scales, zeros = _rounded(weight, config | {"sym": False})
    sizes = (config["bits"], config["group_size"])
    layer = WQLinear_GEMM.from_linear(
        _linear(rounded), *sizes, scales=scales.T, zeros=zeros.T, device="cpu"
    )
    plain = dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), *sizes)
    return dict(layer.state_dict()), plain.T


def _compress(preset: str, weight: torch.Tensor) -> tuple[Any, Any]:
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model: Any = torch.nn.Sequential(_linear(weight))
    apply_quantization_config(model, QuantizationConfig(config_groups={preset: ["Linear"]}))
    layer = model[0]
    settings, grid = layer.quantization_scheme.weights, layer.weight_scale.data
    bands = settings.block_structure or [
        len(weight) if settings.strategy == "tensor" else 1,
        settings.group_size or weight.shape[1],
    ]
    high, low = (
        torch.nn.functional.max_pool2d(sign * weight[None].float(), bands, ceil_mode=True) * sign
        for sign in (1, -1)
    )
    overall = getattr(layer, "weight_global_scale", None)
    if overall is not None:
        overall.data.copy_(generate_gparam(low.min(), high.max()))
    ends = (low.view(grid.shape), high.view(grid.shape))
    scales, zeros = calculate_qparams(*ends, settings, overall)
    grid.copy_(scales)
    layer.weight_zero_point.data.copy_(zeros)
    for name in vars(layer)["_parameters"].keys() & {"input_scale", "input_global_scale"}:
        getattr(layer, name).data.fill_(1)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    return model, compressor


def _compressed(preset: str, weight: torch.Tensor) -> Quantized:
    model, compressor = _compress(preset, weight)
    tensors = {name: tensor.clone() for name, tensor in model[0].state_dict().items()}
    compressor.decompress_model(model)
    return tensors, model[0].weight.data


def _scheme(name: str) -> tuple[Callable[[torch.Tensor], Quantized], dict[str, Any]]:
    """`gptq-4-128`, perhaps `-sym` or `-ordered`; `awq-4-128`; or a compressed-tensors preset.

    One of auto-round's packing formats, such as `auto_round:gptqmodel`, may stand for `gptq`.
    """
    method, *words = name.split("-")
    if not method.startswith(("gptq", "awq", "auto_round")):
        described = _compress(name, torch.ones(128, 128))[1].quantization_config
        return partial(_compressed, name), described.model_dump(mode="json")
    config: dict[str, Any] = {"quant_method": method, "bits": int(words[0])}
    config["group_size"] = -1 if words[1] == "row" else int(words[1])
    if method == "awq":
        return partial(_awq, config), config | {"version": "gemm", "zero_point": True}
    config |= {"sym": "sym" in words, "desc_act": "ordered" in words}
    if method != "gptq":
        config |= {"quant_method": "auto-round", "packing_format": method}
    return partial(_gptq, config), config


def _write(source: Path, target: Path, tensors: Tensors, **config: Any) -> None:
    skipped = shutil.ignore_patterns("*.safetensors", "*.index.json", "config.json")
    shutil.copytree(source, target, ignore=skipped, dirs_exist_ok=True)
    whole = {name: tensor.contiguous() for name, tensor in tensors.items()}
    save_file(whole, target / "model.safetensors", metadata={"format": "pt"})
    settings = json.loads((source / "config.json").read_text()) | config
    (target / "config.json").write_text(json.dumps(settings))


@torch.no_grad()
def publish(source: Path, target: Path, name: str) -> None:
    quantize, config = _scheme(name)
    plain = {k: v for file in source.glob("*.safetensors") for k, v in load_file(file).items()}
    stored = dict(plain)
    for key in filter(_QUANTIZED.fullmatch, list(plain)):
        tensors, plain[key] = quantize(stored.pop(key))
        stored |= {key.removesuffix("weight") + part: each for part, each in tensors.items()}
    _write(source, target / f"{name}.plain", plain)
    _write(source, target / name, stored, quantization_config=config)


if __name__ == "__main__":
    for scheme in sys.argv[3:]:
        publish(Path(sys.argv[1]), Path(sys.argv[2]), scheme)
