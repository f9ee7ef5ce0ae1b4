"""Joins the tensors of each quantized layer into the one `weight` that our model expects."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from cpu_backend.errors import Refusal
from cpu_backend.kernels import formats
from cpu_backend.kernels.formats import Kind
from cpu_backend.kernels.grid_blocks import GridBlocks
from cpu_backend.kernels.repack import Source, bit_fields
from cpu_backend.plugin.quantization import fp4
from cpu_backend.plugin.quantization.scheme import CURE, Scheme
from cpu_backend.plugin.quantization.tensor import QuantizedTensor

Parts = dict[str, torch.Tensor]
Weights = Iterable[tuple[str, torch.Tensor]]

_CODES = ("qweight", "weight_packed", "weight")
_BESIDE = ("qzeros", "scales", "g_idx", "weight_g_idx", "weight_shape", "weight_zero_point")
_SCALES = ("weight_scale", "weight_scale_inv", "weight_scale_2", "weight_global_scale")
_PARTS = (*_CODES, *_BESIDE, *_SCALES)
# A stack of experts is one parameter, so its parts are named by endings.
_STACK = re.compile(r"(.*\.experts\.(?:gate_up|gate|up|down)_proj)(|_blocks|_scales?|_scale_inv)")
_STACK_PARTS = {
    "": "weight",
    "_blocks": "weight_packed",
    "_scale": "weight_scale",
    "_scales": "weight_scale",
    "_scale_inv": "weight_scale_inv",
}
# Our kernels choose the scales of activations and of the KV cache as they run.
RUN_TIME_SCALES = (
    *(
        f".{subject}_{number}"
        for subject in ("activation", "input", "input_global", "output", "q", "k", "v", "kv")
        for number in ("scale", "zero_point")
    ),
    "_proj_activation_scale",
)
_AWQ_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)
_GRIDS = {4: formats.GRID4, 8: formats.GRID8}


class _Layer(NamedTuple):
    """What the reader of a format makes of one layer's tensors."""

    kind: Kind
    shape: tuple[int, int]
    stored: torch.Tensor
    """The codes as the checkpoint has them."""
    unpack: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
    """From `stored` and the numbers of some rows to their codes, as uint8 [rows, inputs]."""
    scales: torch.Tensor
    zeros: torch.Tensor
    g_idx: torch.Tensor | None


@dataclass(frozen=True)
class Target:
    """What the model expects of its weights."""

    dtype: torch.dtype
    hidden_size: int = 0
    conv1d: bool = False
    """Whether its blocks' matrices are [inputs, outputs]."""

    def stacks_inputs_first(self, shapes: dict[str, torch.Size]) -> bool:
        """Only the shapes tell. Of a layer's two stacks, at least one is not square."""
        return any(
            shape[2 if name.endswith("down_proj") else 1] == self.hidden_size
            and shape[1] != shape[2]
            for name, shape in shapes.items()
            if _STACK.fullmatch(name) and name.endswith("proj") and len(shape) == 3
        )


def join_quantized(
    weights: Weights,
    scheme: Scheme,
    target: Target,
    before_read: Callable[[torch.Tensor], None] = lambda _: None,
) -> Iterator[tuple[str, torch.Tensor]]:
    """A layer's tensors may lie in different files, so all are opened first; they are mapped.

    `before_read` is told of each tensor of the checkpoint whose codes are about to be read.
    """
    tensors = [each for each in weights if not each[0].endswith(RUN_TIME_SCALES)]
    layers: dict[str, Parts] = {}
    for name, tensor in tensors:
        weight, part = _place(name)
        layers.setdefault(weight, {})[part] = tensor
    layers = {name: parts for name, parts in layers.items() if _has_codes(parts)}
    inputs_first = target.stacks_inputs_first({name: each.shape for name, each in tensors})
    for name, tensor in tensors:
        weight, _ = _place(name)
        if name.endswith("act.scales") and scheme.method == "awq":
            _require_ones(name, tensor)
        elif weight not in layers:
            yield name, tensor
        elif parts := layers[weight]:
            layers[weight] = {}
            try:
                if _STACK.fullmatch(weight):
                    joined = _stack(weight, parts, scheme, target, inputs_first, before_read)
                else:
                    flip = target.conv1d and "qweight" in parts and "lm_head" not in weight
                    joined = QuantizedTensor.of(
                        _source(weight, parts, scheme, before_read), target.dtype
                    )
                    joined = joined.T if flip else joined
            except (KeyError, IndexError, RuntimeError, ValueError) as error:
                cause = f"it lacks {error}" if isinstance(error, KeyError) else error
                raise Refusal(
                    f"{weight.removesuffix('.weight')} cannot be read as {scheme.method}: {cause}. "
                    "Check that the checkpoint is complete and belongs to its config.json."
                ) from error
            yield weight, joined


def _place(name: str) -> tuple[str, str]:
    """The weight that a tensor may be a part of, and which part."""
    if stack := _STACK.fullmatch(name):
        return stack[1], _STACK_PARTS[stack[2]]
    layer, _, part = name.rpartition(".")
    return (f"{layer}.weight", part) if part in _PARTS else (name, "")


def _has_codes(parts: Parts) -> bool:
    return any(part != "weight" or parts[part].itemsize == 1 for part in parts.keys() & _CODES)


def _require_ones(name: str, scales: torch.Tensor) -> None:
    if (scales != 1).any():
        raise Refusal(
            f"This AWQ checkpoint divides an activation by {name}, which cpu-backend cannot apply. "
            + CURE.replace("AWQ, ", "")
        )


def _stack(
    name: str,
    parts: Parts,
    scheme: Scheme,
    target: Target,
    inputs_first: bool,
    before_read: Callable[[torch.Tensor], None],
) -> torch.Tensor:
    if "weight_packed" in parts:  # gpt-oss stores these by output, and expects them by input.
        rows = {part: each.flatten(0, 1).flatten(1) for part, each in parts.items()}
        source = _source(name, rows, scheme, before_read)
        return QuantizedTensor.of(source, target.dtype, parts["weight_packed"].shape[:1]).mT
    if inputs_first:
        parts = {part: each.mT if each.ndim == 3 else each for part, each in parts.items()}
        scheme = replace(scheme, block=scheme.block[::-1])
    experts = (dict(zip(parts, each, strict=True)) for each in zip(*parts.values(), strict=True))
    sources = (_source(name, each, scheme, before_read) for each in experts)
    stack = torch.stack([QuantizedTensor.of(source, target.dtype) for source in sources])
    return stack.mT if inputs_first else stack


def _source(
    name: str, parts: Parts, scheme: Scheme, before_read: Callable[[torch.Tensor], None]
) -> Source:
    """Each reader takes out the parts that it uses."""
    source: Source
    if fp4.holds(parts):
        source = fp4.read(name, parts, before_read)
    else:
        source = _blocks(name, _read(parts, scheme), scheme, before_read)
    parts.pop("weight_shape", None)
    if parts:
        raise ValueError(f"it also has {' and '.join(parts)}, which this format does not")
    return source


def _read(parts: Parts, scheme: Scheme) -> _Layer:
    if "qweight" not in parts:
        return (_packed if "weight_packed" in parts else _bytes)(parts, scheme)
    if scheme.method not in ("gptq", "awq"):
        raise ValueError("it has a qweight, as GPTQ and AWQ do")
    return (_awq if scheme.method == "awq" else _gptq)(parts, scheme)


def _gptq(parts: Parts, scheme: Scheme) -> _Layer:
    words, zero_words = _words(parts.pop("qweight")), _words(parts.pop("qzeros"))
    outputs = words.shape[1]
    bits = _width(zero_words.shape[1], outputs)
    # The first format takes 1 from each zero point a word at a time, so one of 0 borrows.
    ones = (2**32 - 1) // (2**bits - 1) * scheme.zero_offset
    zeros = _fields(zero_words + ones, bits)[:, :outputs]

    def unpack(stored: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        return _fields(stored.index_select(1, rows).T, bits)

    shape, g_idx = (outputs, len(words) * 32 // bits), parts.pop("g_idx", None)
    return _Layer(_GRIDS[bits], shape, words, unpack, parts.pop("scales").T, zeros.T, g_idx)


def _awq(parts: Parts, scheme: Scheme) -> _Layer:
    """A word holds one input's codes for eight outputs, in the order of _AWQ_PLACES."""

    def unpack(stored: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        columns, which = (rows // 8).unique(return_inverse=True)
        places = which * 8 + torch.tensor(_AWQ_PLACES)[rows % 8]
        return _fields(stored.index_select(1, columns), 4).T.contiguous().index_select(0, places)

    words, zero_words = _words(parts.pop("qweight")), _words(parts.pop("qzeros"))
    zeros = unpack(zero_words, torch.arange(8 * zero_words.shape[1]))
    shape = (8 * words.shape[1], len(words))
    return _Layer(formats.GRID4, shape, words, unpack, parts.pop("scales").T, zeros, None)


def _packed(parts: Parts, scheme: Scheme) -> _Layer:
    """compressed-tensors unpacks to signed codes, and our formats take them unsigned."""
    from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32

    words, (outputs, inputs) = _words(parts.pop("weight_packed")), parts["weight_shape"].tolist()
    if len(words) != outputs:
        raise ValueError(f"it has {len(words)} rows of codes for {outputs} outputs")
    bits, scales = _width(words.shape[1], inputs), parts.pop("weight_scale")
    zeros = parts.pop("weight_zero_point", torch.zeros((), dtype=torch.int8))
    if zeros.dtype == torch.int32:
        zeros = unpack_from_int32(zeros, bits, scales.shape, packed_dim=0)

    def unpack(stored: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        signed = unpack_from_int32(stored.index_select(0, rows), bits, (len(rows), inputs))
        return signed.view(torch.uint8) + 2 ** (bits - 1)

    zeros, g_idx = zeros.short() + 2 ** (bits - 1), parts.pop("weight_g_idx", None)
    return _Layer(_GRIDS[bits], (outputs, inputs), words, unpack, scales, zeros, g_idx)


def _bytes(parts: Parts, scheme: Scheme) -> _Layer:
    weight, g_idx = parts.pop("weight"), parts.pop("weight_g_idx", None)
    if scheme.divides:
        scales = parts.pop("weight_scale_inv").float().reciprocal()
    else:
        scales = parts.pop("weight_scale_inv" if "weight_scale_inv" in parts else "weight_scale")
    zeros = parts.pop("weight_zero_point", torch.zeros(()))
    codes, (outputs, inputs) = weight.view(torch.uint8), weight.shape
    if weight.dtype == torch.int8 and scheme.method != "fp8":
        unsigned = zeros.short() + 128
        return _Layer(
            formats.GRID8, (outputs, inputs), codes, _signed_rows, scales, unsigned, g_idx
        )
    if weight.dtype != torch.float8_e4m3fn:
        raise ValueError(f"its codes are {weight.dtype}")
    if zeros.float().any():
        raise ValueError("it has zero points, which floats do not")
    return _Layer(formats.FLOAT8, (outputs, inputs), codes, _rows, scales, torch.zeros(()), g_idx)


def _rows(stored: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    return stored.index_select(0, rows)


def _signed_rows(stored: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    return _rows(stored, rows).bitwise_xor_(128)


def _width(words: int, fields: int) -> int:
    for bits in (4, 8):
        if words == math.ceil(fields * bits / 32):
            return bits
    raise ValueError(f"{words} words hold {fields} codes of neither 4 nor 8 bits")


def _words(words: torch.Tensor) -> torch.Tensor:
    if words.dtype != torch.int32 or words.ndim != 2:
        raise ValueError(f"it has {words.dtype}{list(words.shape)} for a matrix of words")
    return words


def _fields(words: torch.Tensor, bits: int) -> torch.Tensor:
    """The unsigned fields of each row's int32 words, lowest first, as bytes."""
    octets = torch.from_numpy(words.contiguous().numpy().astype("<i4", copy=False).view("u1"))
    return octets if bits == 8 else bit_fields(octets, bits)


def _blocks(
    name: str, layer: _Layer, scheme: Scheme, before_read: Callable[[torch.Tensor], None]
) -> GridBlocks:
    """Checks that the layer's parts fit together, and finds the block of every weight."""
    kind, (outputs, inputs), stored, unpack, scales, zeros, g_idx = layer
    if not scales.is_floating_point() or not scales.float().isfinite().all():
        raise ValueError("its scales are not all finite floats")
    if kind == formats.FLOAT8:
        before_read(stored)
        if stored.max() == 0xFF or stored.view(torch.int8).max() == 0x7F:
            raise ValueError("it holds NaN")
    scales = scales if scales.ndim == 2 else scales.reshape(-1, 1)
    zeros = zeros.to(torch.uint8).reshape(scales.shape if zeros.numel() > 1 else ())
    if g_idx is None or bool((g_idx == -1).all()):
        g_idx = _groups(inputs, scales.shape[1], (*scheme.block[1:], *scheme.group_sizes))
    if g_idx.shape != (inputs,) or g_idx.min() < 0 or g_idx.max() >= scales.shape[1]:
        raise ValueError(
            f"its g_idx is out of bounds for {inputs} inputs in {scales.shape[1]} groups"
        )

    def read_codes(rows: torch.Tensor) -> torch.Tensor:
        before_read(stored)
        return unpack(stored, rows)

    groups = _groups(outputs, len(scales), scheme.block[:1]), g_idx.long()
    grids = (read_codes, scales, zeros.expand_as(scales), *groups)
    return GridBlocks(name, kind, outputs, torch.arange(inputs), *grids)


def _groups(count: int, groups: int, stated: Sequence[int]) -> torch.Tensor:
    """The group of each of `count` outputs or inputs. The last group may be short."""
    for size in (*stated, count // groups):
        if math.ceil(count / max(size, 1)) == groups and (size in stated or size * groups == count):
            return torch.arange(count) // size
    raise ValueError(f"{groups} scales do not divide {count} weights")
