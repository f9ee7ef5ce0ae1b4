"""The kernel's NUMA memory policy for the calling thread, without libnuma."""

import ctypes
import errno
import os
import platform
from collections.abc import Collection

_DEFAULT, _BIND = 0, 2
_WORD_BITS = 8 * ctypes.sizeof(ctypes.c_ulong)

# The C library wraps neither call. The numbers are those of (get, set)_mempolicy.
_SYSCALLS = {
    "x86_64": (239, 238),
    "aarch64": (236, 237),
    "riscv64": (236, 237),
    "ppc64": (260, 261),
    "ppc64le": (260, 261),
    "s390x": (269, 270),
}


def is_default() -> bool:
    """Whether nobody, numactl for one, has chosen a policy yet. Raises OSError if forbidden."""
    mode = ctypes.c_int()
    _call(0, ctypes.byref(mode), None, ctypes.c_ulong(0), None, ctypes.c_ulong(0))
    return mode.value == _DEFAULT


def restrict(nodes: Collection[int]) -> None:
    """Take each new page from the nearest of `nodes`, or from any node if there are none.

    Threads started afterwards inherit the policy. Raises OSError if it is forbidden.
    """
    mask = (ctypes.c_ulong * (max(nodes, default=0) // _WORD_BITS + 1))()
    for node in nodes:
        mask[node // _WORD_BITS] |= 1 << node % _WORD_BITS
    bits = ctypes.c_ulong(len(mask) * _WORD_BITS + 1)  # the kernel reads one bit less than told
    _call(1, ctypes.c_long(_BIND if nodes else _DEFAULT), mask, bits)


def _call(which: int, *arguments: object) -> None:
    numbers = _SYSCALLS.get(platform.machine())
    if numbers is None:
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
    if ctypes.CDLL(None, use_errno=True).syscall(ctypes.c_long(numbers[which]), *arguments) < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
