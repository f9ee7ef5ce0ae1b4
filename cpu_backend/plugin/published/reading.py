"""Turns the tensors of each quantized layer into the one `weight` that a plain model expects."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from cpu_backend.errors import Refusal
from cpu_backend.kernels import coded
from cpu_backend.kernels.coded import Code
from cpu_backend.plugin.published.carrier import Carried
from cpu_backend.plugin.published.scheme import Scheme

Parts = dict[str, torch.Tensor]

_CODES = ("qweight", "weight_packed", "weight")
_BESIDE = ("qzeros", "scales", "g_idx", "weight_g_idx", "weight_shape", "weight_zero_point")
_SCALES = ("weight_scale", "weight_scale_inv")
# Our kernels choose the scales of activations and of the KV cache as they run.
RUN_TIME_SCALES = tuple(
    f".{subject}_{number}"
    for subject in ("activation", "input", "output", "q", "k", "v", "kv")
    for number in ("scale", "zero_point")
)
_AWQ_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)


def as_plain_for(
    config: Any, weights: Iterable[tuple[str, torch.Tensor]], scheme: Scheme
) -> Iterator[tuple[str, torch.Tensor]]:
    """As the model of this ModelConfig expects them."""
    # Only the name tells that vLLM's GPT-2 turns its matrices round as it loads them.
    return as_plain(weights, scheme, config.dtype, config.hf_config.model_type == "gpt2")


def as_plain(
    weights: Iterable[tuple[str, torch.Tensor]], scheme: Scheme, dtype: torch.dtype, conv1d: bool
) -> Iterator[tuple[str, torch.Tensor]]:
    """A layer's tensors may lie in different files, so all are opened first; they are mapped.

    With `conv1d`, the model expects its blocks' weights as [inputs, outputs].
    """
    left = {name: tensor for name, tensor in weights if not name.endswith(RUN_TIME_SCALES)}
    layers = {name.rpartition(".")[0] for name, tensor in left.items() if _is_codes(name, tensor)}
    for name in list(left):
        layer, _, part = name.rpartition(".")
        if name not in left:
            continue
        if layer not in layers or part not in (*_CODES, *_BESIDE, *_SCALES):
            yield name, left.pop(name)
            continue
        names = {part: f"{layer}.{part}" for part in (*_CODES, *_BESIDE, *_SCALES)}
        parts = {part: left.pop(full) for part, full in names.items() if full in left}
        try:
            weight = _read(parts, scheme)
        except (KeyError, IndexError, RuntimeError, ValueError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise Refusal(
                f"{layer} cannot be read as {scheme.method}: {cause}. Check that the checkpoint is "
                "complete and belongs to its config.json."
            ) from error
        turned = conv1d and "qweight" in parts and not layer.endswith("lm_head")
        yield names["weight"], Carried(weight.T if turned else weight, dtype)


def _is_codes(name: str, tensor: torch.Tensor) -> bool:
    part = name.rpartition(".")[2]
    return part in _CODES and (part != "weight" or tensor.itemsize == 1)


def _read(parts: Parts, scheme: Scheme) -> torch.Tensor:
    """Each reader takes out the parts that it uses."""
    if "qweight" in parts:
        if scheme.method not in ("gptq", "awq"):
            raise ValueError("it has a qweight, as GPTQ and AWQ do")
        weight = (_awq if scheme.method == "awq" else _gptq)(parts, scheme)
    else:
        weight = (_packed if "weight_packed" in parts else _bytes)(parts, scheme)
    parts.pop("weight_shape", None)
    if parts:
        raise ValueError(f"it also has {' and '.join(parts)}, which this format does not")
    return weight


def _gptq(parts: Parts, scheme: Scheme) -> torch.Tensor:
    words, zero_words = parts.pop("qweight"), parts.pop("qzeros")
    outputs = words.shape[1]
    bits = _width(zero_words.shape[1], outputs)
    # The first format takes 1 from each zero point a word at a time, so one of 0 borrows.
    ones = (2**32 - 1) // (2**bits - 1) * scheme.zero_offset
    zeros = _fields(zero_words + ones, bits)[:, :outputs]
    codes = _fields(words.T, bits)
    return _join(codes, bits, parts.pop("scales").T, zeros.T, parts.pop("g_idx", None), scheme)


def _awq(parts: Parts, scheme: Scheme) -> torch.Tensor:
    codes, zeros = (
        _fields(parts.pop(name), 4).unflatten(1, (-1, 8))[..., _AWQ_PLACES].flatten(1).T
        for name in ("qweight", "qzeros")
    )
    return _join(codes, 4, parts.pop("scales").T, zeros, None, scheme)


def _packed(parts: Parts, scheme: Scheme) -> torch.Tensor:
    outputs, inputs = parts["weight_shape"].tolist()
    bits = _width(parts["weight_packed"].shape[1], inputs)
    zeros = parts.pop("weight_zero_point", torch.zeros((), dtype=torch.int8))
    if zeros.dtype == torch.int32:
        zeros = _fields(zeros.T, bits).T[:outputs]
    else:
        zeros = zeros.long() + 2 ** (bits - 1)
    codes = _fields(parts.pop("weight_packed"), bits)[:, :inputs]
    scales, group_of = parts.pop("weight_scale"), parts.pop("weight_g_idx", None)
    return _join(codes, bits, scales, zeros, group_of, scheme)


def _bytes(parts: Parts, scheme: Scheme) -> torch.Tensor:
    weight, group_of = parts.pop("weight"), parts.pop("weight_g_idx", None)
    if scheme.divides:
        scales = parts.pop("weight_scale_inv").float().reciprocal()
    else:
        scales = parts.pop("weight_scale_inv" if "weight_scale_inv" in parts else "weight_scale")
    zeros = parts.pop("weight_zero_point", torch.zeros(()))
    codes = weight.view(torch.uint8)
    if weight.dtype == torch.int8 and scheme.method != "fp8":
        return _join(codes ^ 128, 8, scales, zeros.long() + 128, group_of, scheme)
    if weight.dtype != torch.float8_e4m3fn:
        raise ValueError(f"its codes are {weight.dtype}")
    if (codes | 128).max() == 255:
        raise ValueError("it holds NaN")
    if zeros.float().any():
        raise ValueError("it has zero points, which floats do not")
    return _join(codes, None, scales, torch.zeros(()), group_of, scheme)


def _width(words: int, fields: int) -> int:
    for bits in (4, 8):
        if words == math.ceil(fields * bits / 32):
            return bits
    raise ValueError(f"{words} words hold {fields} codes of neither 4 nor 8 bits")


def _fields(words: torch.Tensor, bits: int) -> torch.Tensor:
    """The unsigned fields of each row's int32 words, lowest first, as bytes."""
    if words.dtype != torch.int32 or words.ndim != 2:
        raise ValueError(f"it has {words.dtype}{list(words.shape)} for a matrix of words")
    octets = torch.from_numpy(words.contiguous().numpy().astype("<i4", copy=False).view("u1"))
    return octets if bits == 8 else torch.stack((octets & 15, octets >> 4), -1).flatten(1)


def _join(
    codes: torch.Tensor,
    bits: int | None,
    scales: torch.Tensor,
    zeros: torch.Tensor,
    group_of: torch.Tensor | None,
    scheme: Scheme,
) -> torch.Tensor:
    """Codes [outputs, inputs], with scales and zero points for bands of outputs and of inputs."""
    if not scales.is_floating_point() or not scales.float().isfinite().all():
        raise ValueError("its scales are not all finite floats")
    code = {4: Code.FOUR_BITS, 8: Code.EIGHT_BITS, None: Code.FLOAT8}[bits]
    scales = scales if scales.ndim == 2 else scales.reshape(-1, 1)
    zeros = zeros.long().reshape(scales.shape if zeros.numel() > 1 else ())
    grids = coded.grids(code, scales.contiguous(), zeros)
    outputs, inputs = codes.shape
    if group_of is None or bool((group_of == -1).all()):
        group_of = _bands(inputs, grids.shape[1], (*scheme.block[1:], *scheme.group_sizes))
    grids = grids[_bands(outputs, len(grids), scheme.block[:1])]
    return grids.gather(1, group_of.long().expand(outputs, inputs)).add_(codes)


def _bands(count: int, bands: int, stated: Sequence[int]) -> torch.Tensor:
    """The band of each of `count` outputs or inputs. The last band may be short."""
    for size in (*stated, count // bands):
        if math.ceil(count / max(size, 1)) == bands and (size in stated or size * bands == count):
            return torch.arange(count) // size
    raise ValueError(f"{bands} scales do not divide {count} weights")
