"""What a checkpoint's `quantization_config` says, as far as its tensors cannot."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from cpu_backend.errors import Refusal
from cpu_backend.plugin.quantization import known_keys

if TYPE_CHECKING:
    from compressed_tensors.quantization import QuantizationArgs

CURE = (
    "Use a GGUF, GPTQ, AWQ, FP8, MXFP4, NVFP4 or compressed-tensors checkpoint, or the 16- or "
    "32-bit one with --quantization cpu_int8 or cpu_int4."
)
GGUF = "cpu_gguf"
MXFP4 = "cpu_mxfp4"
"""What gpt-oss calls mxfp4. Under that name, vLLM would load it into a layout for GPUs."""
EXPORTED = {"cpu_int8": 8, "cpu_int4": 4}
EXPORT_VERSION = 2
_COMPRESSIONS = (
    "dense",
    "mixed-precision",
    "pack-",
    "int-",
    "float-",
    "naive-",
    "mxfp4-",
    "nvfp4-",
)
_MODELOPT = ("fp8", "fp8_per_channel_per_token", "nvfp4", "w4a16_nvfp4", "mixed_precision")
# auto-round's names for the layouts. Two of them store zero points as they are.
_PACKINGS = {
    "auto": ("gptq", "gptq"),
    "auto_round:auto_gptq": ("gptq", "gptq"),
    "auto_round:gptq": ("gptq", "gptq"),
    "auto_round": ("gptq", "gptq_v2"),
    "auto_round:gptqmodel": ("gptq", "gptq_v2"),
    "auto_round:auto_awq": ("awq", "gemm"),
    "auto_round:awq": ("awq", "gemm"),
}
_E4M3 = ("fp8", "e4m3", "float8_e4m3fn")


@dataclass(frozen=True)
class Scheme:
    method: str
    """Such as gptq, awq, compressed-tensors or fp8."""
    bits: int
    """The most that any layer has. For GGUF, the least that a role has on average."""
    group_sizes: tuple[int, ...] = ()
    block: tuple[int, ...] = ()
    """The outputs and inputs that share a scale, where several outputs do."""
    zero_offset: int = 0
    """What the stored zero points lack."""
    divides: bool = False
    """Whether `weight_scale_inv` divides the codes. Despite its name, it usually multiplies."""
    scale_bits: int = 32
    """What a group's scale takes once it is packed."""
    packed_bits: Mapping[str, float] = field(default_factory=dict)
    """What a weight of "layers", "experts" or "tables" takes, where the settings tell."""
    version: int = 0
    """Of an export's format."""


def read_scheme(config: Mapping[str, Any]) -> Scheme:
    """Refuses what cannot be run."""
    try:
        return _read(config)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise Refusal(
            f"The quantization_config in this checkpoint's config.json is malformed: {error}. "
            "Download or export the checkpoint again."
        ) from error


def _read(config: Mapping[str, Any]) -> Scheme:
    method = str(config.get("quant_method") or "an unnamed method").lower()
    if method == "auto-round":
        packing = str(config.get("packing_format") or "auto").lower()
        _require(packing in _PACKINGS, packing)
        return _of_words(*_PACKINGS[packing], config)
    if method in ("gptq", "awq"):
        return _of_words(method, _layout(method, config), config)
    if method == "compressed-tensors":
        return _compressed(config)
    if method == "fp8":
        return _fp8(config)
    if method == MXFP4:
        known_keys.require_known(config, ())
        return Scheme("mxfp4", 4, packed_bits={"experts": 4.25})
    if method == "modelopt":
        return _modelopt(config)
    if method == GGUF:
        return Scheme(
            "GGUF", int(min(config["packed_bits"].values())), packed_bits=config["packed_bits"]
        )
    if method in EXPORTED:
        return _exported(method, config)
    raise _lacking(method)


def _layout(method: str, config: Mapping[str, Any]) -> str:
    """Tools state it under several keys, which must agree."""
    keys = ("checkpoint_format", "format", "version")
    stated = {str(config[key]).lower() for key in keys if config.get(key)}
    if packing := config.get("packing_format"):
        stated.add(_PACKINGS.get(packing, (method, packing))[1])
    layouts = {"gemm" if each == "awq" else each for each in stated}
    _require(len(layouts) < 2, f"{method} in the layouts {' and '.join(sorted(layouts))} at once")
    return next(iter(layouts), "gptq" if method == "gptq" else "gemm")


def _of_words(method: str, layout: str, config: Mapping[str, Any]) -> Scheme:
    known = ("gptq", "gptq_v2") if method == "gptq" else ("gemm",)
    _require(layout in known, f"{method} in the layout {layout}")
    _require(config.get("backend") != "llm-awq", f"{method} in the layout llm-awq")
    parts = _quantized_parts(config)
    widths = {part.get("bits", part.get("w_bit")) for part in parts} - {None, 16, 32}
    _require(bool(widths), f"{method} of no stated width")
    for bits in widths:
        _require(bits in ((4, 8) if method == "gptq" else (4,)), f"{method} of {bits} bits")
    for part in parts:
        known_keys.require_known(part, known_keys.WORDS)
        _require_values(
            method,
            part,
            method=(method,),
            pack_dtype=("int32",),
            data_type=("int", "int_sym", "int_asym"),
        )
        if part is not config:
            _require_values(method, part, format=(layout,), checkpoint_format=(layout,))
    sizes = _sizes(part.get("group_size", part.get("q_group_size")) for part in parts)
    return Scheme(method, max(widths), sizes, zero_offset=int(layout == "gptq"))


def _fp8(config: Mapping[str, Any]) -> Scheme:
    # Only GPTQModel writes these two keys. Its scales are divisors, and its blocks are whole.
    divides = bool(config.get("weight_scale_semantics") or config.get("weight_scale_method"))
    for part in _quantized_parts(config):
        known_keys.require_known(part, known_keys.FP8)
        _require_values(
            "fp8",
            part,
            **dict.fromkeys(("fmt", "format", "checkpoint_format"), _E4M3),
            **dict.fromkeys(("method", "expert_dtype", "store_dtype"), ("fp8",)),
            bits=("8",),
            scale_fmt=("float", "ue8m0"),
            weight_scale_method=("tensor", "row", "block") if divides else (),
            weight_scale_semantics=("inverse",) if divides else (),
        )
    block = _block(config.get("weight_block_size"))
    return Scheme("fp8", 8, block=() if divides else block, divides=divides)


def _modelopt(config: Mapping[str, Any]) -> Scheme:
    known_keys.require_known(config, known_keys.MODELOPT)
    for part in (config, *(config.get("quantized_layers") or {}).values()):
        _require(
            str(part.get("quant_algo")).lower() in _MODELOPT, f"ModelOpt's {part.get('quant_algo')}"
        )
    if "nvfp4" in config["quant_algo"].lower():
        return Scheme("modelopt", 4, (16,), scale_bits=10)
    return Scheme("modelopt", 8, (128,))


def _exported(method: str, config: Mapping[str, Any]) -> Scheme:
    if (version := config.get("format_version", 0)) not in range(1, EXPORT_VERSION + 1):
        raise Refusal(
            f"This export has format version {version}, and this cpu-backend reads up to "
            f"{EXPORT_VERSION}. Upgrade cpu-backend, or export the model again."
        )
    known_keys.require_known(config, ("format_version",))
    plain = dict.fromkeys(("layers", "experts", "tables"), 16) if version == 1 else {}
    return Scheme(method, EXPORTED[method], packed_bits=plain, version=version)


def _quantized_parts(config: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """The settings of the model, and of single layers that are not left in floats."""
    tables = (config.get(name) or {} for name in ("dynamic", "extra_config", "regex_config"))
    layers = (each for table in tables for each in table.values() if isinstance(each, Mapping))
    return [config, *(each for each in layers if each.get("bits") not in (16, 32))]


def _compressed(config: Mapping[str, Any]) -> Scheme:
    name, groups = "compressed-tensors", (config.get("config_groups") or {}).values()
    for part in (config, *groups):
        form = part.get("format") or "dense"
        _require(form.startswith(_COMPRESSIONS), f"{name} in the format {form}")
    sparsity = (config.get("sparsity_config") or {}).get("format", "dense")
    _require(sparsity == "dense", f"{name} in the format {sparsity}")
    _require(not config.get("transform_config"), f"{name} with transforms")
    known_keys.require_known(config, known_keys.COMPRESSED)
    for group in groups:
        known_keys.require_known(group, known_keys.COMPRESSED_GROUP)
    weights = [_weight_arguments(group["weights"]) for group in groups if group.get("weights")]
    blocks = [each.block_structure for each in weights if each.block_structure]
    return Scheme(
        name,
        max((each.num_bits for each in weights), default=16),
        _sizes(each.group_size for each in weights),
        tuple(next(iter(blocks), ())),
        scale_bits=10
        if any((each.type, each.num_bits) == ("float", 4) for each in weights)
        else 32,
    )


def _weight_arguments(stated: Mapping[str, Any]) -> "QuantizationArgs":
    """compressed-tensors reads the values. We list the keys, since it may know more than we do."""
    from compressed_tensors.quantization import QuantizationArgs, QuantizationType

    name = "compressed-tensors"
    known_keys.require_known(stated, known_keys.COMPRESSED_WEIGHTS)
    # Its newest release refuses the actorder of older checkpoints, which their g_idx shows anyway.
    layout = ("type", "num_bits", "strategy", "group_size", "block_structure")
    read = QuantizationArgs(**{key: stated[key] for key in layout if stated.get(key) is not None})
    kind, bits = QuantizationType(read.type).value, read.num_bits
    _require(bits in (4, 8), f"{name} as {kind}{bits}")
    if (kind, bits) != (
        "float",
        4,
    ):  # Only NVFP4 has two levels of scales, and only MXFP4 exponents.
        _require_values(name, stated, strategy=("tensor", "channel", "group", "block"))
        _require("uint8" not in str(stated.get("scale_dtype")), f"{name} as MXFP{bits}")
    return read


def _sizes(stated: Iterator[object]) -> tuple[int, ...]:
    return tuple(dict.fromkeys(size for size in stated if type(size) is int and size > 0))


def _block(stated: Any) -> tuple[int, ...]:
    if stated and [type(size) is int and size > 0 for size in stated] != [True, True]:
        raise ValueError(f"a block of {stated} is not two sizes")
    return tuple(stated or ())


def _require_values(name: str, part: Mapping[str, Any], /, **allowed: tuple[str, ...]) -> None:
    for key, values in allowed.items():
        if (value := part.get(key)) is not None:
            _require(str(value).strip().lower() in values, f"{name} with {key}: {value!r}")


def _require(holds: bool, scheme: str) -> None:
    if not holds:
        raise _lacking(scheme)


def _lacking(scheme: str) -> Refusal:
    return Refusal(
        f"This checkpoint is quantized with {scheme}, which cpu-backend cannot read. {CURE}"
    )
