"""The tensors of a model that `cpu-backend export` wrote. docs/formats.md has the format."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from cpu_backend.errors import Refusal
from cpu_backend.kernels import formats
from cpu_backend.kernels.formats import Kind
from cpu_backend.kernels.portable_codes import Codes, PortableCodes
from cpu_backend.plugin.quantization.readers import Weights
from cpu_backend.plugin.quantization.tensor import QuantizedTensor
from cpu_backend.plugin.quantization.unrotated import UnrotatedCodes, UnrotatedSource

_CODES = {
    f"{kind.name}_codes{'_transposed' * is_transposed}": (kind, is_transposed)
    for kind in (formats.INT8, formats.INT4)
    for is_transposed in (False, True)
}
_VERSIONS: dict[int, tuple[Any, Any]] = {
    1: (UnrotatedCodes, UnrotatedSource),
    2: (Codes, PortableCodes),
}


def parts_of(name: str, codes: Codes, kind: Kind, is_transposed: bool) -> dict[str, torch.Tensor]:
    """The tensors that stand for the checkpoint's `name`."""
    first = next(part for part, meaning in _CODES.items() if meaning == (kind, is_transposed))
    parts = zip((first, *Codes._fields[1:]), codes, strict=True)
    return {f"{name}.{part}": each for part, each in parts}


def join(
    weights: Weights, version: int, dtype: torch.dtype, before_read: Callable[[torch.Tensor], None]
) -> Iterator[tuple[str, torch.Tensor]]:
    layout, source = _VERSIONS[version]
    tensors, others = dict(weights), layout._fields[1:]
    places = {name: name.rpartition(".") for name in tensors}
    quantized = {weight for weight, _, part in places.values() if part in _CODES}
    for name, (weight, _, part) in places.items():
        if part in _CODES:
            kind, is_transposed = _CODES[part]
            rest = (tensors.get(f"{weight}.{each}", torch.empty(0)) for each in others)
            before_read(tensors[name])
            joined = _weight(weight, kind, layout(tensors[name], *rest), source, dtype)
            yield weight, joined.mT if is_transposed else joined
        elif weight not in quantized or part not in others:
            yield name, tensors[name]


def _weight(name: str, kind: Kind, stored: Any, source: Any, dtype: torch.dtype) -> torch.Tensor:
    shape = (*stored.codes.shape[:-1], *stored.input_scales.shape[-1:])
    fits = len(shape) in (2, 3) and all(
        (each.shape, each.dtype) == (wanted.shape, wanted.dtype)
        for each, wanted in zip(stored, stored.empty(kind, shape, "meta"), strict=True)
    )
    if not fits or not all(each.isfinite().all() for each in stored[2:]):
        raise Refusal(
            f"The codes, tags and scales of {name} in this export are missing or damaged. Copy or "
            "export the model again."
        )

    def matrix(own: Any) -> torch.Tensor:
        return QuantizedTensor.of(
            source(name, kind, shape[-2], torch.arange(shape[-1]), own), dtype
        )

    if len(shape) == 2:
        return matrix(stored)
    return torch.stack([matrix(stored._make(each)) for each in zip(*stored, strict=True)])
