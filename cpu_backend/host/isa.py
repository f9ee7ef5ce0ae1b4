"""Architecture, instruction-set features, and the kernel variant that they allow."""

import re
from dataclasses import dataclass

from cpu_backend.errors import Refusal
from cpu_backend.host import settings
from cpu_backend.host.machine import Arch, Machine


@dataclass(frozen=True)
class Variant:
    """One build of the kernels. `core_flops` is a core's rough rate in 16-bit prefill."""

    name: str
    arch: Arch | None
    features: frozenset[str]
    core_flops: float
    # Whether it has bfloat16 products. They round their activations to bfloat16 too.
    multiplies_bfloat16: bool = False
    dtypes: tuple[str, ...] = ("bfloat16", "float16", "float32")

    @property
    def auto_dtype(self) -> str:
        """What `--dtype auto` makes of a float32 checkpoint. It keeps a 16-bit one as it is."""
        return "bfloat16" if self.multiplies_bfloat16 else "float32"

    def runs_on(self, machine: Machine) -> bool:
        return self.arch in (None, machine.arch) and self.features <= machine.features


_AVX2 = frozenset({"avx2", "fma", "f16c"})
_AVX512 = _AVX2 | {"avx512f", "avx512bw", "avx512dq", "avx512vl"}
_VNNI = _AVX512 | {"avx512_vnni"}
_AMX = _VNNI | {"amx_tile", "amx_int8", "amx_bf16"}

# Best first. The rates only size a step; those of variants that were never timed are estimates.
VARIANTS = (
    Variant("amx", "x86", _AMX, 300e9, multiplies_bfloat16=True),
    Variant("avx512_bf16", "x86", _VNNI | {"avx512_bf16"}, 120e9, multiplies_bfloat16=True),
    Variant("avx512_vnni", "x86", _VNNI, 100e9),
    Variant("avx512", "x86", _AVX512, 100e9),
    Variant("avx_vnni", "x86", _AVX2 | {"avx_vnni"}, 70e9),
    Variant("avx2", "x86", _AVX2, 70e9),
    Variant("i8mm", "arm", frozenset({"asimddp", "i8mm", "bf16"}), 100e9, multiplies_bfloat16=True),
    Variant("dotprod", "arm", frozenset({"asimddp"}), 30e9),
    Variant("neon", "arm", frozenset({"asimd"}), 20e9),
    Variant("mma", "power", frozenset({"mma"}), 150e9, multiplies_bfloat16=True),
    Variant("vsx3", "power", frozenset({"vsx3"}), 30e9),
    Variant("vsx", "power", frozenset({"vsx2"}), 30e9),
    Variant("generic", None, frozenset(), 15e9),
)

# How each architecture shows in `uname -m`, and in /proc/cpuinfo.
_SIGNS: dict[Arch, tuple[str, str]] = {
    "s390x": (r"s390", r"IBM/S390"),
    "riscv": (r"riscv", r"^isa\s*: rv"),
    "power": (r"ppc|powerpc", r"^cpu\s*: (POWER|Power|PPC)|^timebase\s*:"),
    "arm": (r"aarch64|arm", r"^CPU (implementer|architecture)\s*:|^Features\s*:.*\b(asimd|neon)"),
    "x86": (r"x86|amd64|i[3-6]86", r"^flags\s*:|^vendor_id\s*:"),
}


def architecture(uname: str, cpuinfo: str) -> Arch:
    """The family named by `uname -m` or, where that is not known, shown by /proc/cpuinfo."""
    for arch, (name, sign) in _SIGNS.items():
        if re.match(name, uname.lower()) if uname else re.search(sign, cpuinfo, re.MULTILINE):
            return arch
    return "unknown"


def features(arch: Arch, cpuinfo: str) -> frozenset[str]:
    """The features that every CPU has, under the kernel's names."""
    key = {"riscv": "isa", "power": "cpu"}.get(arch, "flags|[Ff]eatures")
    lines = set(re.findall(rf"^(?:{key})\s*:(.*)$", cpuinfo, re.MULTILINE))
    parse = {"riscv": _riscv_features, "power": _power_features}.get(arch, str.split)
    sets = [frozenset(parse(line)) for line in lines]
    return frozenset.intersection(*sets) if sets else frozenset()


def variant_named(name: str) -> Variant:
    return next(variant for variant in VARIANTS if variant.name == name)


def select_variant(machine: Machine, requested: str | None) -> Variant:
    """The requested variant, or the best that the machine runs."""
    usable = [variant for variant in VARIANTS if variant.runs_on(machine)]
    for variant in usable:
        if requested in (None, variant.name):
            return variant
    known = any(variant.name == requested for variant in VARIANTS)
    cause = "needs instructions that this CPU lacks" if known else "is not a kernel variant"
    raise Refusal(
        f"{settings.ISA}={requested} {cause}. "
        f"Choose {' or '.join(variant.name for variant in usable)}, or unset it."
    )


def _riscv_features(line: str) -> list[str]:
    base, *extensions = line.strip().split("_")
    return [*re.sub(r"^rv\d+", "", base), *extensions]


def _power_features(line: str) -> list[str]:
    """POWER lists no features, so they follow from the generation."""
    match = re.search(r"power([0-9]{1,3})", line.lower())
    generation = int(match[1]) if match else 0
    vector = ["altivec"] if "altivec" in line else []
    firsts = {"vsx": 7, "vsx2": 8, "vsx3": 9, "mma": 10}
    return vector + [name for name, since in firsts.items() if generation >= since]
