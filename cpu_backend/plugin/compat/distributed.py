"""Wrappers of how vLLM connects its processes. patches.py gives the reasons."""

from __future__ import annotations

import functools
import inspect
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch
import zmq

from cpu_backend.host import queues
from cpu_backend.plugin.compat.patching import Original

if TYPE_CHECKING:
    from vllm.distributed.device_communicators.shm_broadcast import MessageQueue, SpinCondition

_SHARED_BACKEND = "shared_gloo"


def make_small_queue(construct: Original, *args: object, **kwargs: object) -> None:
    """Larger messages go by socket."""
    call = inspect.signature(construct).bind(*args, **kwargs)
    call.arguments.update(max_chunk_bytes=queues.CHUNK_BYTES, max_chunks=queues.CHUNKS)
    construct(*call.args, **call.kwargs)


class _LosslessSocket(zmq.Socket):
    """Ignores two options with which a wake-up may be dropped, so that a reader sleeps for 5 s."""

    def setsockopt(self, option: int, value: Any) -> None:  # type: ignore[override]
        if option not in (zmq.SNDHWM, zmq.CONFLATE):
            self.set(option, value)


def make_sleeping_reader(
    construct: Original,
    condition: SpinCondition,
    is_reader: bool,
    context: zmq.Context[Any],
    notify_address: str,
) -> None:
    sockets = SimpleNamespace(
        socket=functools.partial(context.socket, socket_class=_LosslessSocket)
    )
    construct(condition, is_reader, sockets, notify_address, busy_loop_s=0)


def unlink_when_ready(wait: Original, queue: MessageQueue) -> None:
    """Remove a queue's file once its readers have opened it."""
    wait(queue)
    if queue.buffer is not None and queue.buffer.is_creator:
        queue.buffer.is_creator = False
        queue.buffer.shared_memory.unlink()


def listens_on(is_wildcard: Original, endpoint: str) -> bool:
    from cpu_backend.plugin.server import kv_events

    return endpoint.startswith(kv_events.LOOPBACK) or is_wildcard(endpoint)


def share_one_connection(new_group: Original, *args: object, **kwargs: object) -> object:
    """The new process groups of a lone rank all use the connection of its world group."""
    if torch.distributed.get_world_size() == 1:
        kwargs["backend"] = _SHARED_BACKEND
        if _SHARED_BACKEND not in torch.distributed.Backend.backend_list:
            torch.distributed.Backend.register_backend(
                _SHARED_BACKEND, _world_connection, devices=["cpu"]
            )
    return new_group(*args, **kwargs)


def _world_connection(*_: object) -> torch._C._distributed_c10d.Backend:
    world = torch.distributed.distributed_c10d._get_default_group()
    return world._get_backend(torch.device("cpu"))
