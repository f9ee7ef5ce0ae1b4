"""The sizes of a model's weights, from the tensors of one that was built without them."""

import math
from dataclasses import dataclass

import torch
from vllm.config import ModelConfig, VllmConfig
from vllm.transformers_utils.config import get_safetensors_params_metadata

from cpu_backend.kernels.linear import packed_bytes
from cpu_backend.plugin.config.meta_device import MetaTensors
from cpu_backend.plugin.loader.matrices import (
    Matrix,
    Role,
    copied_matrices,
    matrices_of,
    output_heads,
    tower_prefixes,
)
from cpu_backend.plugin.quantization import methods
from cpu_backend.plugin.quantization.scheme import EXPORTED, Scheme

_LARGEST_GROUP = 256


@dataclass
class WeightSizes:
    """Of one rank."""

    held: int = 0
    tables: int = 0
    """Buffers that the model computes, such as the rotary table."""
    loading: int = 0
    """What is held unpacked at once while the model loads."""
    streamed: int = 0
    """Bytes that one token reads."""
    head: int = 0
    """The output head's part of those."""
    multiply_adds: int = 0
    """For one token, without the output head."""
    widest: int = 0
    """The most values that a product reads and writes for one token."""


def weight_sizes(model: torch.nn.Module, config: VllmConfig) -> WeightSizes:
    settings, sizes = config.model_config, WeightSizes()
    every = list(matrices_of(model, methods.weight_bits(settings.quantization)))
    matrices = list({id(each.weight): each for each in reversed(every)}.values())
    tables = [each for each in matrices if each.role is Role.TABLE]
    heads = output_heads(every)
    generates = settings.runner_type != "pooling"
    towers = tower_prefixes(model)
    quantized = _quantized_share(settings, matrices, model, config.parallel_config.world_size)
    for matrix in matrices:
        size = _packed_bytes(matrix, settings, quantized)
        is_head = generates and any(matrix.weight is head.weight for head in heads)
        # vLLM loads a head that a checkpoint holds though it is tied, and then drops it.
        if not (is_head and settings.word_embeddings_untied_by_checkpoint and len(tables) > 1):
            sizes.held += size
        sizes.head += size * is_head
        sizes.streamed += size * is_head
        if matrix.role is not Role.TABLE and not matrix.name.startswith(towers):
            *stacked, outputs, inputs = matrix.weight.shape
            chosen = matrix.layer.top_k if stacked else 1
            sizes.streamed += size * chosen // math.prod(stacked)
            sizes.multiply_adds += chosen * outputs * inputs
            sizes.widest = max(sizes.widest, chosen * (outputs + inputs))
    packed = {id(each.weight) for each in matrices if each.role is not Role.ABSORBED}
    sizes.held += sum(each.nbytes for each in model.parameters() if id(each) not in packed)
    sizes.tables = sum(each.nbytes for each in model.buffers())
    unpacked = [each for each in matrices if not _is_never_unpacked(each, settings)]
    others = [each.weight.nbytes for each in unpacked if each.role is not Role.TABLE]
    # Tables are packed last. A tensor of the checkpoint lies beside the place that it is copied to.
    sizes.loading = (
        sum(each.weight.nbytes for each in unpacked) - sum(others) + 2 * max(others, default=0)
    )
    return sizes


def copy_bytes(model: torch.nn.Module, bits: int) -> int:
    shapes = (each.weight.shape for each in copied_matrices(model))
    return sum(math.prod(s[:-2]) * packed_bytes(s[-2], s[-1], torch.bfloat16, bits) for s in shapes)


def _packed_bytes(matrix: Matrix, settings: ModelConfig, quantized: float) -> int:
    *stacked, outputs, inputs = matrix.weight.shape
    size = math.prod(stacked) * packed_bytes(outputs, inputs, matrix.weight.dtype, matrix.bits)
    scheme = methods.checkpoint_scheme(settings)
    if scheme is None or (matrix.bits and not (scheme.version and scheme.packed_bits)):
        return size
    if bits := scheme.packed_bits.get(_role_name(matrix)):
        return round(matrix.weight.numel() * bits / 8)
    if matrix.role is not Role.LAYER or scheme.packed_bits:
        return size
    repacked = matrix.weight.numel() * _bits_of(scheme) / 8
    return round(quantized * repacked + (1 - quantized) * size)


def _role_name(matrix: Matrix) -> str:
    if matrix.role is Role.LAYER:
        return "experts" if matrix.weight.ndim == 3 else "layers"
    return "tables" if matrix.role is Role.TABLE else "others"


def _is_never_unpacked(matrix: Matrix, settings: ModelConfig) -> bool:
    scheme = methods.checkpoint_scheme(settings)
    if scheme is None or scheme.bits >= 16:
        return False
    return _role_name(matrix) in scheme.packed_bits or scheme.method in EXPORTED


def _bits_of(scheme: Scheme) -> float:
    """Of a repacked weight, with its share of a scale."""
    largest = 128 if scheme.method == "fp8" else _LARGEST_GROUP
    return scheme.bits + scheme.scale_bits / min([*scheme.group_sizes, largest])


def _quantized_share(
    settings: ModelConfig, matrices: list[Matrix], model: torch.nn.Module, ranks: int
) -> float:
    """How much of the layers' weights the checkpoint has quantized. Its headers tell, if any."""
    scheme = methods.checkpoint_scheme(settings)
    if scheme is None or scheme.packed_bits:
        return 0.0
    headers = get_safetensors_params_metadata(settings.model, revision=settings.revision)
    plain = sum(
        math.prod(each["shape"])
        for name, each in headers.items()
        if isinstance(each, dict)
        and each.get("dtype") in ("BF16", "F16", "F32")
        and "scale" not in name
    )
    in_layers = sum(each.weight.numel() for each in matrices if each.role is Role.LAYER)
    elsewhere = sum(each.numel() for each in model.parameters()) - in_layers
    return 1 - min(max(plain / ranks - elsewhere, 0) / max(in_layers, 1), 1)


def adapter_bytes(model: torch.nn.Module, config: VllmConfig) -> int:
    """Of the LoRA slots. This adds them to the model."""
    if config.lora_config is None:
        return 0
    from cpu_backend.plugin.lora.slots import AdapterSlots

    with MetaTensors() as mode:
        AdapterSlots.on(model, config)
    return mode.peak_bytes
