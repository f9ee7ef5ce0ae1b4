"""Loads the native runtime and chooses the kernel variant."""

import ctypes
import logging
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from pathlib import Path

import torch  # noqa: F401  # First, so that the runtime binds to the OpenMP library of torch.

from cpu_backend.errors import Refusal
from cpu_backend.host import installed, settings

_log = logging.getLogger(__name__)

PATH = installed.DIRECTORY / installed.RUNTIME
_REINSTALL = "Reinstall cpu-backend on this machine: pip install --force-reinstall --no-deps ."

_TEXT, _POINTER, _INT, _INT64 = ctypes.c_char_p, ctypes.c_void_p, ctypes.c_int, ctypes.c_int64
_SIGNATURES: dict[str, tuple[type | None, list[type]]] = {
    "cb_variants": (_TEXT, []),
    "cb_self_check": (_TEXT, [_TEXT]),
    "cb_kernel": (_TEXT, [_TEXT, _TEXT, _POINTER]),
    "cb_launch": (_TEXT, [_POINTER, _INT64, _INT]),
    "cb_program_new": (_POINTER, [_POINTER, _POINTER, _INT64]),
    "cb_program_run": (_TEXT, [_POINTER, _INT64, _POINTER]),
    "cb_program_free": (None, [_POINTER]),
    "cb_team_configure": (None, [_POINTER, _INT, _INT]),
    "cb_team_phases": (_TEXT, []),
    "cb_team_thread_ids": (_INT, [_POINTER, _INT]),
    "cb_team_release": (None, []),
}


@dataclass(frozen=True)
class Kernel:
    """What csrc/runtime/op.h says of a kernel."""

    word: int
    writes: int
    row_tensors: int


@cache
def runtime() -> ctypes.CDLL:
    if not PATH.exists():
        raise Refusal(f"The native library {PATH} is missing, so no kernel can run. {_REINSTALL}")
    try:
        library = ctypes.CDLL(str(PATH))
        for name, (result, arguments) in _SIGNATURES.items():
            function = getattr(library, name)
            function.restype, function.argtypes = result, arguments
    except (OSError, AttributeError) as error:
        raise Refusal(f"The native library cannot be loaded: {error}. {_REINSTALL}") from None
    return library


def usable_variants() -> list[str]:
    """Those that were built and that this CPU can run, best first."""
    return list(runtime().cb_variants().decode().split())


@cache
def variant() -> str:
    """The variant in use: the first to pass the self-check, from the best or CPU_BACKEND_ISA."""
    usable = usable_variants()
    if "generic" not in usable:
        raise Refusal(f"The kernel libraries are missing from {PATH.parent}. {_REINSTALL}")
    chosen = settings.requested_isa() or usable[0]
    if chosen not in usable:
        raise Refusal(
            f"{settings.ISA}={chosen} names no kernel variant that was built and can run on this "
            f"CPU. Choose among {', '.join(usable)}, or unset it."
        )
    for name, lower in pairwise(usable[usable.index(chosen) :]):
        if (fault := runtime().cb_self_check(name.encode())) is None:
            return name
        _log.warning(
            "The %s kernels failed their self-check: %s. Stepping down to %s. Reinstall "
            "cpu-backend with another compiler, and report this with `cpu-backend doctor --json`.",
            name,
            fault.decode(),
            lower,
        )
    try:
        _find("generic", "matmul")
    except ValueError as error:
        raise Refusal(f"The generic kernels cannot be loaded: {error}. {_REINSTALL}") from None
    return "generic"


def variant_path() -> Path:
    """The library that holds the kernels in use."""
    return PATH.with_name(f"{PATH.stem}_{variant()}.so")


def kernel(name: str) -> Kernel:
    return _find(variant(), name)


def check(failure: bytes | None) -> None:
    """Raises what a native call returned, if anything."""
    if failure is not None:
        kind = MemoryError if failure.startswith(b"out of memory") else ValueError
        raise kind(failure.decode())


@cache
def _find(variant_name: str, name: str) -> Kernel:
    info = (ctypes.c_int64 * 3)()
    check(runtime().cb_kernel(variant_name.encode(), name.encode(), info))
    return Kernel(*info)
