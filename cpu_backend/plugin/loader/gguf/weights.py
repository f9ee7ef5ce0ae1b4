"""A GGUF model's tensors, under the names and in the order of rows that its checkpoint had."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator

import numpy as np
import torch
from gguf import GGMLQuantizationType
from numpy.typing import NDArray

from cpu_backend.errors import Refusal
from cpu_backend.host.units import format_bytes
from cpu_backend.plugin.loader.gguf import blocks, rope, undo
from cpu_backend.plugin.loader.gguf.families import Config, Family
from cpu_backend.plugin.loader.gguf.reader import Model, Stored
from cpu_backend.plugin.quantization.tensor import QuantizedTensor

Block = dict[str, Stored]

_NO_MATRICES = ("ssm_a", "ssm_d", "ssm_norm", "ssm_conv1d")
_TABLES = ("token_embd.weight", "output.weight", "per_layer_token_embd.weight")


def read(
    model: Model, family: Family, config: Config, dtype: torch.dtype
) -> Iterator[tuple[str, torch.Tensor]]:
    def tensor(name: str, stored: Stored, scales: Stored | None) -> torch.Tensor:
        if len(stored.shape) == 1 or name.partition(".")[0] in _NO_MATRICES:
            return torch.from_numpy(stored.values())
        overall = torch.from_numpy(scales.values()).flatten() if scales else None
        source = blocks.source_of(stored, overall)
        return QuantizedTensor.of(source, dtype, stored.shape[:-2])

    return _restored(model, family, config, tensor)


def require_placeable(model: Model, family: Family, config: Config) -> None:
    """Goes through the same steps with no values."""
    for _ in _restored(
        model, family, config, lambda _, each, __: torch.empty(each.shape, device="meta")
    ):
        pass


def packed_bits(model: Model) -> dict[str, float]:
    """What a weight of each role takes on average."""
    weights: Counter[str] = Counter()
    bits: defaultdict[str, float] = defaultdict(float)
    for name, each in model.tensors.items():
        own = blocks.packed_bits(each)
        if len(each.shape) > 1:
            role = "tables" if name in _TABLES else "experts" if "_exps" in name else "layers"
            weights[role] += math.prod(each.shape)
            bits[role] += math.prod(each.shape) * own
    return {role: bits[role] / count for role, count in weights.items()}


def cost_of_widening(model: Model) -> str | None:
    widened = [each for each in model.tensors.values() if each.type in blocks.WIDENED]
    if not widened:
        return None
    before = sum(math.prod(each.shape) * each.bits for each in widened) / 8
    after = sum(math.prod(each.shape) * blocks.packed_bits(each) for each in widened) / 8
    types = ", ".join(sorted({each.type.name for each in widened}))
    return (
        f"{model.name} has tensors of the types {types}, which have no kernel and are widened from "
        f"{format_bytes(int(before))} to {format_bytes(int(after))}. A file of that size in Q4_K_M "
        "or IQ4_XS is more accurate."
    )


def _restored(
    model: Model,
    family: Family,
    config: Config,
    tensor: Callable[[str, Stored, Stored | None], torch.Tensor],
) -> Iterator[tuple[str, torch.Tensor]]:
    for layer, block in _blocks(model, config["num_hidden_layers"]).items():
        if undo.separate_pairs in family.undo:
            _pair_rows(block)
        scales = _take_scales(block)
        tensors = {name: tensor(name, each, scales.get(name)) for name, each in block.items()}
        for step in family.undo:
            step(tensors, config)
        for name, each in tensors.items():
            own = family.name_of(name, layer)
            if own is None:
                raise Refusal(
                    f"{model.name} holds {'' if layer is None else f'blk.{layer}.'}{name}, for "
                    f"which cpu-backend's {model.architecture} has no place. Use the checkpoint "
                    "that it was converted from."
                )
            if "{e}" in own:
                yield from (
                    (own.format(e=number), part) for number, part in enumerate(each.unbind())
                )
            else:
                yield own, each


def _blocks(model: Model, layers: int) -> dict[int | None, Block]:
    """Without the layers for multi-token prediction, which come last."""
    found: dict[int | None, Block] = defaultdict(dict)
    for name, stored in model.tensors.items():
        numbered = re.fullmatch(r"blk\.(\d+)\.(.+)", name)
        layer, own = (int(numbered[1]), numbered[2]) if numbered else (None, name)
        is_prediction = layer is not None and layers <= layer < model.get(".block_count")
        if own not in rope.TENSORS and not is_prediction:
            found[layer][own] = stored
    return found


def _take_scales(block: Block) -> dict[str, Stored | None]:
    """NVFP4 has a tensor for its overall scale, and one for activations that we do not need."""
    scales = {}
    for name in [name for name, each in block.items() if each.type == GGMLQuantizationType.NVFP4]:
        block.pop(name.replace(".weight", ".input_scale"), None)
        scales[name] = block.pop(name.replace(".weight", ".scale"), None)
    return scales


def _pair_rows(block: Block) -> None:
    """Makes one source of gates and values, since rows from two would be packed one at a time."""
    gates, values = (block.get(f"ffn_{part}_exps.weight") for part in ("gate", "up"))
    if not (gates and values and gates.type == values.type != GGMLQuantizationType.NVFP4):
        return

    def read(rows: NDArray[np.int64]) -> NDArray[np.uint8]:
        is_value = rows % 2 == 1
        own = gates.read(rows[~is_value] // 2)
        both = np.empty((len(rows), own.shape[1]), np.uint8)
        both[~is_value], both[is_value] = own, values.read(rows[is_value] // 2)
        return both

    experts, outputs, inputs = gates.shape
    del block["ffn_gate_exps.weight"], block["ffn_up_exps.weight"]
    block["ffn_pairs_exps.weight"] = Stored(
        gates.name, gates.type, (experts, 2 * outputs, inputs), read
    )
