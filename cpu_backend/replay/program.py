"""A graph bound to memory, ready to run."""

import ctypes
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from itertools import groupby
from typing import Any

import torch
from torch.autograd import profiler
from torch.utils._pytree import tree_leaves, tree_map

from cpu_backend.kernels import encoding, pages
from cpu_backend.kernels.native import NativeProgram
from cpu_backend.replay import arena
from cpu_backend.replay.graph import ZERO, ForeignOp, Graph, NativeOp, Size, View

# Drafts change the token count at every step, so the tensors for so many counts are kept.
_KEPT_COUNTS = 32


class _Memory:
    """The table of where each buffer is."""

    def __init__(self, graph: Graph, max_tokens: int) -> None:
        layout = arena.lay_out(graph)
        block = pages.fresh(layout.size.at(max_tokens))
        self.arena_bytes = block.nbytes
        start, temporaries = Size(int(block.storage_offset())), block.untyped_storage()
        self._places = {n: (temporaries, start + offset) for n, offset in layout.offsets.items()}
        for number, buffer in enumerate(graph.buffers):
            if not isinstance(buffer, Size):
                self._places[number] = (buffer, ZERO)

    def address(self, view: View) -> Size:
        storage, start = self._places[view.buffer]
        return Size(storage.data_ptr()) + start + view.offset * view.dtype.itemsize

    def realize(self, tree: Any, tokens: int) -> Any:
        """The tree with a tensor for each View and an int for each Size."""

        def value(leaf: Any) -> Any:
            if not isinstance(leaf, View):
                return leaf.at(tokens) if isinstance(leaf, Size) else leaf
            storage, start = self._places[leaf.buffer]
            offset = start.at(tokens) // leaf.dtype.itemsize + leaf.offset.at(tokens)
            shape, strides = ([s.at(tokens) for s in sizes] for sizes in (leaf.shape, leaf.strides))
            tensor = torch.empty(0, dtype=leaf.dtype, device="cpu")
            return tensor.set_(storage, offset, shape, strides)

        return tree_map(value, tree)

    def realizer(self, tree: Any) -> Callable[[int], Any]:
        """realize() of this tree as a function of the token count, with recent results kept."""
        return lru_cache(_KEPT_COUNTS)(partial(self.realize, tree))


class _NativeRun:
    """Consecutive native ops: one call, and one parallel region."""

    def __init__(self, ops: Sequence[NativeOp], memory: _Memory) -> None:
        self.names = [op.name for op in ops]
        words: list[Size | int] = []
        for op in ops:
            tensors = [
                encoding.tensor_words(memory.address(view), view.dtype, view.shape, view.strides)
                if view
                else encoding.ABSENT
                for view in op.tensors
            ]
            words += encoding.op_words(op.name, tensors, op.ints, op.floats, op.chained)
        sizes = [word if isinstance(word, Size) else Size(word) for word in words]
        self.run = NativeProgram([s.base for s in sizes], [s.slope for s in sizes]).run


class _ForeignRun:
    def __init__(self, op: ForeignOp, memory: _Memory) -> None:
        self.names = [op.function.name()]
        self._op, self._tensors = op, memory.realizer((*op.arguments, op.results))

    def run(self, tokens: int, seconds: Any = None) -> None:
        start = time.perf_counter()
        args, kwargs, places = self._tensors(tokens)
        with torch.inference_mode():
            results = tree_leaves((self._op.direct or self._op.function)(*args, **kwargs))
            made = (result for result in results if isinstance(result, torch.Tensor))
            for place, result in zip(places, made, strict=True):
                if place is not None:
                    place.copy_(result)
        if seconds is not None:
            seconds[0] += time.perf_counter() - start


class Program:
    """Call it with a token count. What it returns is its own memory, valid until the next call."""

    def __init__(self, graph: Graph, max_tokens: int) -> None:
        self.graph, self.max_tokens = graph, max_tokens
        self._memory = _Memory(graph, max_tokens)
        self._parts: list[_NativeRun | _ForeignRun] = []
        for kind, run in groupby(graph.ops, type):
            ops: list[Any] = list(run)
            if kind is NativeOp:
                self._parts.append(_NativeRun(ops, self._memory))
            else:
                self._parts += (_ForeignRun(op, self._memory) for op in ops)
        self._calls: list[tuple[Callable[..., None], Any]] = [(p.run, None) for p in self._parts]
        self._result = self._memory.realizer(graph.result)
        self.stages = sum(not (isinstance(op, NativeOp) and op.chained) for op in graph.ops)
        self.foreign_ops = Counter(op.function.name() for op in graph.ops if type(op) is ForeignOp)

    @property
    def memory_bytes(self) -> int:
        """The most that its activations take, which they do in a step of `max_tokens`."""
        return self._memory.arena_bytes

    @property
    def native_calls(self) -> int:
        return sum(isinstance(part, _NativeRun) for part in self._parts)

    def __call__(self, tokens: int) -> Any:
        if not 1 <= tokens <= self.max_tokens:
            raise ValueError(f"recorded for 1 to {self.max_tokens} tokens, not for {tokens}")
        if profiler._is_profiler_enabled:
            for stage in self._single_stages:
                with profiler.record_function(f"cpu_backend::{'+'.join(stage.names)}"):
                    stage.run(tokens)
        else:
            for run, seconds in self._calls:
                run(tokens, seconds)
        return self._result(tokens)

    def rebound(self, pairs: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> "Program":
        """The same program with memory of its own, on the second tensor of each equal pair."""
        others: dict[Any, Any] = {a.untyped_storage(): b.untyped_storage() for a, b in pairs}
        buffers = [others.get(buffer, buffer) for buffer in self.graph.buffers]
        return Program(replace(self.graph, buffers=buffers), self.max_tokens)

    @cached_property
    def _single_stages(self) -> list[_NativeRun | _ForeignRun]:
        """A call for each stage, so that PyTorch's profiler sees them."""
        stages: list[list[Any]] = []
        for op in self.graph.ops:
            if not (isinstance(op, NativeOp) and op.chained):
                stages.append([])
            stages[-1].append(op)
        return [
            _NativeRun(ops, self._memory)
            if isinstance(ops[0], NativeOp)
            else _ForeignRun(ops[0], self._memory)
            for ops in stages
        ]

    def start_profile(self) -> None:
        self._calls = [(p.run, (ctypes.c_double * len(p.names))()) for p in self._parts]

    def stop_profile(self) -> dict[str, float]:
        """Seconds by op name since `start_profile`, waits at barriers included."""
        totals: dict[str, float] = {}
        for part, (_, seconds) in zip(self._parts, self._calls, strict=True):
            for name, spent in zip(part.names, seconds or (), strict=False):
                totals[name] = totals.get(name, 0.0) + spent
        self._calls = [(part.run, None) for part in self._parts]
        return totals


def native_share(programs: Collection[Program]) -> float:
    """The share of these programs' ops that our kernels run."""
    foreign = sum(program.foreign_ops.total() for program in programs)
    return 1 - foreign / max(sum(len(program.graph.ops) for program in programs), 1)


def summary(programs: Collection[Program]) -> str:
    """A line for the log about programs that together make one step."""
    ops = sum(len(program.graph.ops) for program in programs)
    foreign = sum((program.foreign_ops for program in programs), Counter[str]())
    native, calls = ops - foreign.total(), sum(program.native_calls for program in programs)
    mebibytes = sum(program.memory_bytes for program in programs) / 2**20
    text = (
        f"{native} of {ops} ops are native ({100 * native // max(ops, 1)}%), "
        f"in {calls} call{'s' * (calls != 1)} and up to {mebibytes:.0f} MiB"
    )
    left = ", ".join(f"{name} x{count}" for name, count in foreign.most_common())
    return f"{text}; PyTorch runs {left}" if left else text
