"""Runs native ops: at once, or encoded ahead of time as a program."""

import ctypes
import weakref
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import torch

from cpu_backend.kernels import encoding, library
from cpu_backend.kernels.library import variant

__all__ = [
    "NativeProgram",
    "Op",
    "diverted",
    "do_without_team",
    "encode",
    "launch",
    "load",
    "query",
    "variant",
]


class Op(NamedTuple):
    """One call of a kernel. The kernel's source says what its arguments are."""

    name: str
    tensors: Sequence[torch.Tensor | None]
    ints: Sequence[int] = ()
    floats: Sequence[float] = ()


_diversion: ContextVar[Callable[[Op], None] | None] = ContextVar("diversion", default=None)
_alone: ContextVar[bool] = ContextVar("alone", default=False)


def load() -> None:
    """Loads the kernels now. Raises Refusal if that cannot be done."""
    variant()


def launch(*ops: Op) -> None:
    """Runs the ops in one parallel region. Raises ValueError if a kernel rejects its arguments."""
    divert = _diversion.get()
    if divert is None:
        _run_words(encode(*ops))
    else:
        for op in ops:
            divert(op)


def do_without_team() -> None:
    """From now on, this thread runs what it launches by itself, even while the team is busy."""
    _alone.set(True)


def query(name: str, ints: Sequence[int]) -> tuple[int, int]:
    """Asks a kernel for two numbers. No tensor is made, so it is safe while tracing."""
    answer = array("q", (0, 0))
    out = encoding.tensor_words(answer.buffer_info()[0], torch.int64, (1, 2), (2, 1))
    _run_words(encoding.op_words(name, [out], ints, ()))
    return answer[0], answer[1]


def _run_words(words: Sequence[int]) -> None:
    packed = array("q", words)
    library.check(library.runtime().cb_launch(*packed.buffer_info(), _alone.get()))


@contextmanager
def diverted(receiver: Callable[[Op], None] | None) -> Iterator[None]:
    """Hands launched ops to `receiver` instead of running them. With None, they run again."""
    token = _diversion.set(receiver)
    try:
        yield
    finally:
        _diversion.reset(token)


def encode(*ops: Op) -> list[int]:
    """The words hold addresses: the tensors must outlive any program that is made of them."""
    words: list[int] = []
    for op in ops:
        words += encoding.op_words(op.name, [_words(t) for t in op.tensors], op.ints, op.floats)
    return words


def _words(tensor: torch.Tensor | None) -> Sequence[int]:
    if tensor is None:
        return encoding.ABSENT
    if not tensor.is_cpu or not tensor.ndim:
        raise ValueError(
            "a kernel takes CPU tensors of at least one dimension; "
            f"got {list(tensor.shape)} on {tensor.device}"
        )
    return encoding.tensor_words(tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())


class NativeProgram:
    """Encoded ops in which each word is `base + slope * tokens`."""

    def __init__(self, base: Sequence[int], slope: Sequence[int] | None = None) -> None:
        runtime = library.runtime()
        if slope is not None and len(slope) != len(base):
            raise ValueError("a program needs one slope for each word")
        base_words, slope_words = array("q", base), array("q", slope or ())
        slope_address = slope_words.buffer_info()[0] if slope else None
        self._handle = runtime.cb_program_new(base_words.buffer_info()[0], slope_address, len(base))
        self._run = runtime.cb_program_run
        weakref.finalize(self, runtime.cb_program_free, self._handle)

    def run(self, tokens: int = 0, seconds: "ctypes.Array[ctypes.c_double] | None" = None) -> None:
        """`seconds`, if given, has an entry for each op, to which its time is added."""
        library.check(self._run(self._handle, tokens, seconds))
