"""vLLM's device communicator: shared memory on one host, and gloo between hosts."""

import pickle
import weakref
from typing import Any

import torch
from vllm.distributed.device_communicators.base_device_communicator import DeviceCommunicatorBase

from cpu_backend.kernels import collectives, encoding
from cpu_backend.plugin.distributed import all_reduce, shm, ubatch

_BY_NAME: "weakref.WeakValueDictionary[str, Communicator]" = weakref.WeakValueDictionary()


def segments() -> dict[str, collectives.Segment]:
    """Those of this process, by kind of group."""
    return {name.partition(":")[0]: each.segment for name, each in _BY_NAME.items() if each.segment}


class Communicator(DeviceCommunicatorBase):
    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__(*args, **kwargs)
        in_steps = self.unique_name.startswith(("tp:", "pp:"))
        self.segment = shm.open_segment(self.cpu_group) if in_steps else None
        self.supports_tensor_dict = self.segment is not None
        _BY_NAME[self.unique_name] = self

    def all_reduce(self, input_: torch.Tensor) -> torch.Tensor:
        return self._collective(input_, "all_reduce", [])

    def all_gather(self, input_: torch.Tensor, dim: int = -1) -> torch.Tensor:
        return self._collective(input_, "all_gather", [dim])

    def reduce_scatter(self, input_: torch.Tensor, dim: int = -1) -> torch.Tensor:
        return self._collective(input_, "reduce_scatter", [dim])

    def send(self, tensor: torch.Tensor, dst: int | None = None) -> None:
        if self.segment is None:
            super().send(tensor, dst)
        else:
            peer = (self.rank_in_group + 1) % self.world_size if dst is None else dst
            collectives.send(tensor, peer, *self.segment)

    def recv(self, size: torch.Size, dtype: torch.dtype, src: int | None = None) -> torch.Tensor:
        if self.segment is None:
            return super().recv(size, dtype, src)
        tensor = torch.empty(size, dtype=dtype)
        peer = (self.rank_in_group - 1) % self.world_size if src is None else src
        collectives.receive(tensor, peer, *self.segment)
        return tensor

    def send_tensor_dict(self, tensor_dict: dict[str, Any], dst: int) -> None:
        tensors = {key: t for key, t in tensor_dict.items() if isinstance(t, torch.Tensor)}
        layouts = {key: (tensor.shape, tensor.dtype) for key, tensor in tensors.items()}
        header = bytearray(pickle.dumps(({**tensor_dict, **layouts}, list(layouts))))
        self.send(torch.tensor([len(header)]), dst)
        self.send(torch.frombuffer(header, dtype=torch.uint8), dst)
        for tensor in tensors.values():
            self.send(tensor, dst)

    def recv_tensor_dict(self, src: int) -> dict[str, Any]:
        length = int(self.recv(torch.Size([1]), torch.int64, src))
        header = self.recv(torch.Size([length]), torch.uint8, src)
        values, tensors = pickle.loads(header.numpy().data)
        for key in tensors:
            shape, dtype = values[key]
            values[key] = self.recv(shape, dtype, src)
        return values

    def destroy(self) -> None:
        _BY_NAME.pop(self.unique_name, None)
        self.segment = None

    def _shares(self, x: torch.Tensor) -> bool:
        is_trivial = x.ndim == 0 or x.numel() == 0
        return self.segment is not None and x.dtype in encoding.FLOATS and not is_trivial

    def _collective(self, x: torch.Tensor, kind: str, dims: list[int]) -> torch.Tensor:
        if self.segment and self._shares(x) and not ubatch.in_use():
            return getattr(collectives, kind)(x, *dims, *self.segment)
        if ubatch.in_micro_batch():  # Greenlets must not switch inside a call of PyTorch's.
            return self.exchange(x, kind, dims)
        return torch.ops.cpu_backend_ranks.exchange(x, self.unique_name, kind, dims)

    def exchange(self, x: torch.Tensor, kind: str, dims: list[int]) -> torch.Tensor:
        """A collective outside the thread team, during which another micro-batch may compute."""
        segment, own = self.segment, x.clone(memory_format=torch.contiguous_format)
        if segment and self._shares(x):
            return ubatch.run(lambda: getattr(collectives, kind)(own, *dims, *segment))
        if kind == "all_reduce":
            return ubatch.run(lambda: all_reduce.in_place(own, self.device_group))
        return ubatch.run(lambda: getattr(DeviceCommunicatorBase, kind)(self, own, *dims))


def _exchange(x: torch.Tensor, group: str, kind: str, dims: list[int]) -> torch.Tensor:
    return _BY_NAME[group].exchange(x, kind, dims)


_LIBRARY = torch.library.Library("cpu_backend_ranks", "DEF")
_LIBRARY.define("exchange" + torch.library.infer_schema(_exchange, mutates_args=()))
_LIBRARY.impl("exchange", _exchange, "CPU")

OPAQUE_OPS = {torch.ops.cpu_backend_ranks.exchange.default: _exchange}
"""By which a recorded step calls out to gloo, or to the thread that serves micro-batches."""
