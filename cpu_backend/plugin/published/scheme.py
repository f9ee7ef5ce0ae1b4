"""What a checkpoint's `quantization_config` says, as far as its tensors cannot."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from cpu_backend.errors import Refusal

CURE = (
    "Use a GPTQ, AWQ, FP8 or compressed-tensors checkpoint of 4 or 8 bits, or the 16- or 32-bit "
    "one with --quantization cpu_int8 or cpu_int4."
)
_COMPRESSIONS = ("dense", "mixed-precision", "pack-", "int-", "float-", "naive-")


@dataclass(frozen=True)
class Scheme:
    method: str
    """gptq, awq, compressed-tensors or fp8."""
    bits: int
    """The most that any layer has."""
    group_sizes: tuple[int, ...] = ()
    block: tuple[int, ...] = ()
    """The outputs and inputs that share a scale, where several outputs do."""
    zero_offset: int = 0
    """What the stored zero points lack."""


def refuse_gguf(model: str) -> None:
    """A file, or a repository with or without a `:Q4_0`."""
    named = re.search(r"[-_.]gguf(:\w+)?/?$", model, re.IGNORECASE)
    if named and not os.path.exists(os.path.join(model, "config.json")):
        raise _lacking("GGUF")


def read_scheme(config: Mapping[str, Any]) -> Scheme:
    """Refuses what cannot be run."""
    try:
        return _read(config)
    except (AttributeError, TypeError, ValueError) as error:
        raise Refusal(
            f"The quantization_config in this checkpoint's config.json is malformed: {error}. "
            "Download or export the checkpoint again."
        ) from error


def _read(config: Mapping[str, Any]) -> Scheme:
    method = str(config.get("quant_method") or "an unnamed method").lower()
    layout = config.get("checkpoint_format") or config.get("format") or config.get("version")
    if method == "auto-round":
        packing = str(config.get("packing_format") or "auto_round:auto_gptq")
        method = next((each for each in ("gptq", "awq") if each in packing), packing)
        layout = None
    if method in ("gptq", "awq"):
        return _of_words(method, str(layout or method).lower(), config)
    if method == "compressed-tensors":
        return _compressed(config)
    if method == "fp8":
        _require(config.get("fmt", "e4m3") == "e4m3", f"fp8 in {config.get('fmt')}")
        return Scheme(method, 8, block=_block(config.get("weight_block_size")))
    raise _lacking(method)


def _of_words(method: str, layout: str, config: Mapping[str, Any]) -> Scheme:
    known = ("gptq", "gptq_v2") if method == "gptq" else ("awq", "gemm")
    _require(layout in known, f"{method} in the layout {layout}")
    parts = [config, *_overrides(config)]
    widths = {part.get("bits", part.get("w_bit")) for part in parts} - {None, 16, 32}
    _require(bool(widths), f"{method} of no stated width")
    for bits in widths:
        _require(bits in ((4, 8) if method == "gptq" else (4,)), f"{method} of {bits} bits")
    sizes = _sizes(part.get("group_size", part.get("q_group_size")) for part in parts)
    return Scheme(method, max(widths), sizes, zero_offset=int(layout == "gptq"))


def _overrides(config: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    for name in ("dynamic", "extra_config"):
        yield from (each for each in (config.get(name) or {}).values() if isinstance(each, Mapping))


def _compressed(config: Mapping[str, Any]) -> Scheme:
    name, groups = "compressed-tensors", (config.get("config_groups") or {}).values()
    for part in (config, *groups):
        form = part.get("format") or "dense"
        _require(form.startswith(_COMPRESSIONS), f"{name} in the format {form}")
    sparsity = (config.get("sparsity_config") or {}).get("format", "dense")
    _require(sparsity == "dense", f"{name} in the format {sparsity}")
    _require(not config.get("transform_config"), f"{name} with transforms")
    weights = [group["weights"] for group in groups if group.get("weights")]
    for each in weights:
        kind, bits = each.get("type", "int"), each.get("num_bits", 8)
        _require(bits == 8 or (kind, bits) == ("int", 4), f"{name} as {kind}{bits}")
    blocks = [each["block_structure"] for each in weights if each.get("block_structure")]
    return Scheme(
        name,
        max((each.get("num_bits", 8) for each in weights), default=16),
        _sizes(each.get("group_size") for each in weights),
        _block(next(iter(blocks), None)),
    )


def _sizes(stated: Iterator[Any]) -> tuple[int, ...]:
    return tuple(dict.fromkeys(size for size in stated if type(size) is int and size > 0))


def _block(stated: Any) -> tuple[int, ...]:
    if stated and [type(size) is int and size > 0 for size in stated] != [True, True]:
        raise ValueError(f"a block of {stated} is not two sizes")
    return tuple(stated or ())


def _require(holds: bool, scheme: str) -> None:
    if not holds:
        raise _lacking(scheme)


def _lacking(scheme: str) -> Refusal:
    return Refusal(
        f"This checkpoint is quantized with {scheme}, which cpu-backend cannot read. {CURE}"
    )
