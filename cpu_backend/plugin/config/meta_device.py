"""Builds and runs a model without its weights, as any rank, in a process that then ends."""

import logging
import os
import pickle
import weakref
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from vllm.config import ParallelConfig
from vllm.distributed import parallel_state

from cpu_backend.errors import Refusal

T = TypeVar("T")
aten = torch.ops.aten

_META, _CPU = torch.device("meta"), torch.device("cpu")
_MOST_REAL_FLOATS, _MOST_REAL_INTEGERS = 1 << 14, 1 << 22


class MetaTensors(TorchDispatchMode):
    """New tensors that are large lie on the meta device, and so does all that is computed of them.

    Small ones stay real, since models compute with sizes and indices as they are built and run.
    """

    def __init__(self) -> None:
        super().__init__()
        self.peak_bytes = self._bytes = 0
        """The most that tensors made in this mode would have held at once."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, given = dict(kwargs or {}), _tensors((args, kwargs))
        if func.overloadpacket in (aten._to_copy, aten.to):
            result = _convert(func, args, kwargs)
        elif any(each.name == "device" for each in func._schema.arguments):
            result = func(*args, **kwargs | {"device": _META})
            most = _MOST_REAL_FLOATS if result.is_floating_point() else _MOST_REAL_INTEGERS
            if result.numel() <= most:
                result = func(*args, **kwargs | {"device": _CPU})
        elif any(each.is_meta for each in given):
            result = _on_meta(func, args, kwargs)
        else:
            result = func(*args, **kwargs)
        inputs = {each.untyped_storage() for each in given}
        for storage in {each.untyped_storage() for each in _tensors(result)} - inputs:
            self._count(storage.nbytes())
            weakref.finalize(storage, self._count, -storage.nbytes())
        return result

    def _count(self, size: int) -> None:
        self._bytes += size
        self.peak_bytes = max(self.peak_bytes, self._bytes)


def _convert(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor:
    """A tensor may change its dtype, but never its device."""
    if func is aten.to.other:
        return args[0].to(args[1].dtype)
    args, kwargs = tree_map_only(torch.device, lambda _: args[0].device, (args, kwargs))
    return func(*args, **kwargs)


def _on_meta(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if func._schema.is_mutable and isinstance(args[0], torch.Tensor) and not args[0].is_meta:
        return args[0]
    if func.overloadpacket in (aten.index, aten.index_put_):  # A real mask gives the shape.
        return func(args[0].to(_META), args[1], *_to_meta(args[2:]), **kwargs)
    return func(*_to_meta(args), **_to_meta(kwargs))


def _to_meta(tree: T) -> T:
    return tree_map_only(torch.Tensor, lambda each: each.to(_META), tree)


def _tensors(tree: object) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def pose_as_rank(parallel: ParallelConfig, stage: int) -> None:
    """Become the first tensor rank of a pipeline stage, in groups that connect to nobody."""
    tensor, pipeline = parallel.tensor_parallel_size, parallel.pipeline_parallel_size
    places = dict.fromkeys(("_DP", "_DCP", "_PCP", "_PP_SINGLE_STAGE"), (0, 1))
    places |= dict.fromkeys(("_TP", "_EP"), (0, tensor))
    places |= {"_PP": (stage, pipeline), "_WORLD": (stage * tensor, pipeline * tensor)}
    for name, (rank, size) in places.items():
        setattr(parallel_state, name, _UnconnectedGroup(rank, size))


class _UnconnectedGroup(parallel_state.GroupCoordinator):
    def __init__(self, rank: int, size: int) -> None:
        self.rank = self.rank_in_group = self.local_rank = rank
        self.ranks, self.world_size = list(range(size)), size
        self.device, self.device_communicator, self.mq_broadcaster = _CPU, None, None
        self.cpu_group = self.device_group = SimpleNamespace(size=lambda: size, rank=lambda: rank)

    def all_reduce(self, input_: torch.Tensor) -> torch.Tensor:
        return input_

    def all_gather(self, input_: torch.Tensor, dim: int = -1) -> torch.Tensor:
        return torch.cat([input_] * self.world_size, dim)


def in_child_process(function: Callable[[], T]) -> T:
    """Building a model changes vLLM's globals. multiprocessing would refuse a daemon a child."""
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        try:
            logging.disable(logging.WARNING)  # The real model will say it all again.
            torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
            try:
                outcome: object = function()
            except Exception as error:
                outcome = error if isinstance(error, Refusal) else Refusal(repr(error))
            with open(writer, "wb") as pipe:
                pickle.dump(outcome, pipe)
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader, "rb") as pipe:
        answer = pipe.read()
    _, status = os.waitpid(child, 0)
    if not answer:
        raise Refusal(
            "The process that sizes the model ended with status "
            f"{os.waitstatus_to_exitcode(status)}. Free some memory, and try again."
        )
    if isinstance(outcome := pickle.loads(answer), Refusal):
        raise outcome
    return outcome  # type: ignore[return-value]
