"""Which kernel variants this installation has, and which of them the native runtime accepts."""

import ctypes
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from cpu_backend.errors import Refusal
from cpu_backend.host import settings
from cpu_backend.host.isa import VARIANTS, Variant
from cpu_backend.host.machine import Machine

DIRECTORY = Path(__file__).parent.parent / "kernels"
RUNTIME = "libcpu_backend.so"


@dataclass(frozen=True)
class Installed:
    """Names of variants, best first. The mappings give the reasons."""

    built: tuple[str, ...]
    dropped: Mapping[str, str]  # The compiler could not build them.
    usable: tuple[str, ...]
    faulty: Mapping[str, str]  # They fail the self-check.

    @property
    def works(self) -> bool:
        return "generic" in self.usable

    def in_use(self, wanted: Variant) -> Variant:
        """What runs when the CPU's features, or the user, ask for `wanted`."""
        lower = VARIANTS[VARIANTS.index(wanted) :]
        return next((variant for variant in lower if variant.name in self.usable), wanted)

    def check_requested(self, name: str | None) -> None:
        if name and self.usable and name not in (*self.usable, *self.faulty):
            raise Refusal(
                f"{settings.ISA}={name} {self._obstacle(name)}. "
                f"Choose {' or '.join(self.usable)}, or unset it."
            )

    def problems(self, wanted: Variant) -> Iterator[str]:
        if not self.works:
            yield "The native libraries are missing or broken. Install cpu-backend again with pip."
        elif wanted.name not in self.usable:
            cure = "Install cpu-backend again with GCC 11 or later."
            if wanted.name in self.built and wanted.name not in self.faulty:
                cure = "AMX needs Linux 5.16 or later, and a sandbox that allows arch_prctl."
            yield (
                f"The {wanted.name} variant {self._obstacle(wanted.name)}, so the slower "
                f"{self.in_use(wanted).name} runs. {cure}"
            )

    def _obstacle(self, name: str) -> str:
        if name in self.dropped:
            return f"could not be compiled ({self.dropped[name]})"
        if name in self.faulty:
            return f"fails its self-check ({self.faulty[name]})"
        return "needs registers that the system withholds" if name in self.built else "is not built"


def read_installed(directory: Path, machine: Machine) -> Installed:
    files = {each.name: directory / f"libcpu_backend_{each.name}.so" for each in VARIANTS}
    built = tuple(name for name, file in files.items() if file.is_file())
    notes = {name: file.with_suffix(".dropped") for name, file in files.items()}
    dropped = {name: note.read_text() for name, note in notes.items() if note.is_file()}
    try:
        faults = _self_checks(directory / RUNTIME)
    except (OSError, AttributeError) as error:
        # A wheel may have no OpenMP library but PyTorch's. Then the CPU's features must answer.
        runnable = [each.name for each in VARIANTS if each.name in built and each.runs_on(machine)]
        faults = dict.fromkeys(runnable if str(error).startswith(("libgomp", "libomp")) else (), "")
    usable = tuple(name for name, fault in faults.items() if not fault)
    return Installed(built, dropped, usable, {name: why for name, why in faults.items() if why})


def _self_checks(path: Path) -> dict[str, str]:
    runtime = ctypes.CDLL(str(path))
    runtime.cb_variants.restype = runtime.cb_self_check.restype = ctypes.c_char_p
    names = runtime.cb_variants().split()
    return {name.decode(): (runtime.cb_self_check(name) or b"").decode() for name in names}
