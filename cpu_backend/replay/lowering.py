"""PyTorch's ops as native ones. A rule gets the op's result and then its arguments."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cpu_backend.kernels import encoding, norm, pointwise
from cpu_backend.kernels.native import Op
from cpu_backend.kernels.registration import as_rows

aten = torch.ops.aten
_INDICES = (torch.int32, torch.int64)
_ZERO = torch.zeros((), dtype=torch.float32, device="cpu")

# PyTorch would split these into ops that we have no rules for.
WHOLE = {aten.layer_norm.default, aten.rms_norm.default}


def lower(func: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> list[Op]:
    """The native ops that do the same, or none if there are none."""
    rule = _RULES.get(func)
    if rule is None or result.dtype not in encoding.FLOATS or result.ndim >= encoding.MAX_DIMS:
        return []
    ops = rule(result, *args, **kwargs)
    takes = (*encoding.FLOATS, *_INDICES)
    usable = all(t is None or t.dtype in takes for op in ops for t in op.tensors)
    return ops if usable else []


def _pointwise(name: str, out: Tensor, a: Tensor, b: Tensor | float = 1.0) -> list[Op]:
    out = torch.atleast_1d(out)
    if isinstance(b, Tensor):
        b = b.expand_as(out)
    return [pointwise.op(name, out, a.expand_as(out), b)]


def _binary(name: str, out: Tensor, a: Any, b: Any, alpha: float = 1) -> list[Op]:
    return _pointwise(name, out, a, b) if alpha == 1 and isinstance(a, Tensor) else []


def _copy(out: Tensor, source: Tensor, **_: Any) -> list[Op]:
    return _pointwise("copy", out, source)


def _fill(out: Tensor, value: float) -> list[Op]:
    return _pointwise("add", out, _ZERO, value)


def _power(out: Tensor, x: Tensor, exponent: float) -> list[Op]:
    if exponent == 2:
        return _pointwise("mul", out, x, x)
    name = {3: "cube", -0.5: "rsqrt"}.get(exponent)
    return _pointwise(name, out, x) if name else []


def _gelu(out: Tensor, x: Tensor, approximate: str = "none") -> list[Op]:
    return _pointwise("gelu_tanh" if approximate == "tanh" else "gelu", out, x)


def _softplus(out: Tensor, x: Tensor, beta: float = 1, threshold: float = 20) -> list[Op]:
    return _pointwise("softplus", out, x) if beta == 1 and threshold >= 20 else []


def _clamp(out: Tensor, x: Tensor, low: float | None = None, high: float | None = None) -> list[Op]:
    raised = _pointwise("at_least", out, x, -math.inf if low is None else low)
    return raised + _pointwise("at_most", out, out, math.inf if high is None else high)


def _cat(out: Tensor, parts: Sequence[Tensor], dim: int = 0) -> list[Op]:
    parts = [part for part in parts if part.numel()]
    places = out.split([part.shape[dim] for part in parts], dim) if parts else ()
    return [op for place, part in zip(places, parts, strict=True) for op in _copy(place, part)]


def _stack(out: Tensor, parts: Sequence[Tensor], dim: int = 0) -> list[Op]:
    return _cat(out, [part.unsqueeze(dim) for part in parts], dim)


def _outer_product(out: Tensor, a: Tensor, b: Tensor) -> list[Op]:
    return _pointwise("mul", out, a, b) if a.shape[-1] == 1 else []


def _rows_of(out: Tensor, table: Tensor, ids: Tensor, from_end: bool = False) -> list[Op]:
    ids = ids.squeeze()
    if table.ndim != 2 or table.stride(1) != 1 or ids.ndim > 1 or not out.is_contiguous():
        return []
    rows = out.view(ids.numel(), table.shape[1])
    return [Op("gather", (rows, torch.atleast_1d(ids), table), (from_end,))]


def _index(out: Tensor, table: Tensor, indices: Sequence[Tensor]) -> list[Op]:
    return _rows_of(out, table, indices[0], from_end=True) if len(indices) == 1 else []


def _mean(out: Tensor, x: Tensor, dims: Any, keepdim: bool = False, **_: Any) -> list[Op]:
    if not x.ndim or list(dims or ()) not in ([-1], [x.ndim - 1]) or not _float_lines(x):
        return []
    return [Op("mean", (as_rows(out if keepdim else out[..., None]), as_rows(x)))]


def _layer_norm(
    out: Tensor,
    x: Tensor,
    shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *_: Any,
) -> list[Op]:
    usable = len(shape) == 1 and _float_lines(out, x, weight, bias)
    return [norm.norm_op("layer_norm", out, x, weight, bias, eps)] if usable else []


def _rms_norm(
    out: Tensor,
    x: Tensor,
    shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> list[Op]:
    if len(shape) != 1 or eps is None or not _float_lines(out, x, weight):
        return []
    return [norm.norm_op("rms_norm", out, x, weight, None, eps)]


def _float_lines(*tensors: Tensor | None) -> bool:
    return all(t is None or (t.dtype in encoding.FLOATS and t.stride(-1) == 1) for t in tensors)


_RULES: dict[Any, Callable[..., list[Op]]] = {
    **{
        getattr(getattr(aten, name + in_place), overload): partial(_binary, name)
        for name in ("add", "sub", "mul", "div")
        for in_place in ("", "_")
        for overload in ("Tensor", "Scalar")
    },
    **{
        getattr(aten, name + in_place).default: partial(_pointwise, name)
        for name in ("rsqrt", "cos", "sin", "tanh", "sigmoid", "silu", "relu", "exp")
        for in_place in ("", "_")
    },
    aten.neg.default: lambda out, x: _pointwise("mul", out, x, -1.0),
    aten.pow.Tensor_Scalar: _power,
    aten.gelu.default: _gelu,
    aten.softplus.default: _softplus,
    aten.clamp.default: _clamp,
    aten._to_copy.default: _copy,
    aten.clone.default: _copy,
    aten.copy_.default: lambda out, _, source, *__, **___: _copy(out, source),
    aten.zeros.default: lambda out, *_, **__: _fill(out, 0.0),
    aten.zeros_like.default: lambda out, *_, **__: _fill(out, 0.0),
    aten.zero_.default: lambda out, _: _fill(out, 0.0),
    aten.fill_.Scalar: lambda out, _, value: _fill(out, value),
    aten.fill_.Tensor: lambda out, _, value: _copy(out, value),
    aten.cat.default: _cat,
    aten.stack.default: _stack,
    aten.mm.default: _outer_product,
    aten.bmm.default: _outer_product,
    aten.embedding.default: lambda out, table, ids, *_: _rows_of(out, table, ids),
    aten.index_select.default: lambda out, x, dim, ids: _rows_of(out, x, ids) if dim == 0 else [],
    aten.index.Tensor: _index,
    aten.mean.dim: _mean,
    aten.layer_norm.default: _layer_norm,
    aten.rms_norm.default: _rms_norm,
}
