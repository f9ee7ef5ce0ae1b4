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
    dtypes: tuple[str, ...] = ("bfloat16", "float16", "float32")

    def runs_on(self, machine: Machine) -> bool:
        return self.arch in (None, machine.arch) and self.features <= machine.features


# Best first.
VARIANTS = (
    Variant("avx2", "x86", frozenset({"avx2", "fma", "f16c"}), core_flops=70e9),
    Variant("generic", None, frozenset(), core_flops=15e9),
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
    match = re.search(r"power(\d+)", line.lower())
    generation = int(match[1]) if match else 0
    vector = ["altivec"] if "altivec" in line else []
    return vector + [name for name, since in (("vsx", 7), ("mma", 10)) if generation >= since]
