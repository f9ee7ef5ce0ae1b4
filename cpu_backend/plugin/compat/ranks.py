"""Patches of the way in which vLLM starts its ranks and connects them."""

import functools
import importlib
import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any

import torch

from cpu_backend.plugin.compat.patching import override, replaced

_QUEUE_CHUNK_BYTES, _QUEUE_CHUNKS = 256 << 10, 10
QUEUE_BYTES = (_QUEUE_CHUNK_BYTES + 4096) * _QUEUE_CHUNKS
"""The most that one of vLLM's message queues takes of /dev/shm."""


def install() -> None:
    _modest_queues()
    _nameless_queues()
    _lock_within_the_process()
    _fork_workers()
    _bind_stores_to_their_host()
    _publish_events_on_loopback()


def _modest_queues() -> None:
    """Make the queues between processes small, and their readers sleep.

    vLLM's take up to 240 MiB of /dev/shm each, and their readers spin for a second after every
    message, on the cores that compute. Neither has a setting. Larger messages go by socket.
    """
    import zmq
    from vllm.distributed.device_communicators.shm_broadcast import MessageQueue, SpinCondition

    make_queue = MessageQueue.__init__

    @functools.wraps(make_queue)
    def make_small_queue(*args: Any, **kwargs: Any) -> None:
        call = inspect.signature(make_queue).bind(*args, **kwargs)
        call.arguments.update(max_chunk_bytes=_QUEUE_CHUNK_BYTES, max_chunks=_QUEUE_CHUNKS)
        make_queue(*call.args, **call.kwargs)

    MessageQueue.__init__ = make_small_queue

    class Lossless(zmq.Socket):
        """With these options a wake-up may be dropped, and a reader then sleeps for 5 s."""

        def setsockopt(self, option: int, value: Any) -> None:  # type: ignore[override]
            if option not in (zmq.SNDHWM, zmq.CONFLATE):
                self.set(option, value)

    make_condition = SpinCondition.__init__

    @functools.wraps(make_condition)
    def make_sleeper(condition: Any, is_reader: bool, context: Any, notify_address: str) -> None:
        sockets = SimpleNamespace(socket=functools.partial(context.socket, socket_class=Lossless))
        make_condition(condition, is_reader, sockets, notify_address, busy_loop_s=0)

    SpinCondition.__init__ = make_sleeper


def _nameless_queues() -> None:
    """Remove a queue's file once its readers have it. vLLM leaves a killed writer's behind."""
    from vllm.distributed.device_communicators.shm_broadcast import MessageQueue

    wait = MessageQueue.wait_until_ready

    @functools.wraps(wait)
    def wait_and_unlink(messages: Any) -> None:
        wait(messages)
        if messages.buffer is not None and messages.buffer.is_creator:
            messages.buffer.is_creator = False
            messages.buffer.shared_memory.unlink()

    MessageQueue.wait_until_ready = wait_and_unlink


def _lock_within_the_process() -> None:
    """vLLM gives even a lone rank a lock between processes, which is a file in /dev/shm."""
    from vllm.v1.executor import uniproc_executor

    uniproc_executor.Lock = threading.Lock


def _fork_workers() -> None:
    """Let a forked engine fork its workers, which use no CUDA.

    Once anything has asked PyTorch for a GPU, vLLM would spawn them. That costs an import, and
    breaks a script with no main guard.
    """
    from vllm.utils import system_utils

    system_utils.cuda_is_in_bad_fork = lambda: False


def _bind_stores_to_their_host() -> None:
    """Replicas meet at a TCPStore whose host is loopback, but which listens on every interface."""
    from vllm.distributed import utils

    from cpu_backend.plugin.ranks import loopback

    override(utils, "TCPStore", loopback.tcp_store)


def _publish_events_on_loopback() -> None:
    """vLLM's publisher of KV events listens on every interface or, given a host, connects to it."""
    from vllm.distributed.kv_events import ZmqEventPublisher

    from cpu_backend.plugin.server import kv_events

    is_wildcard = ZmqEventPublisher._is_bind_endpoint

    @functools.wraps(is_wildcard)
    def listens(endpoint: str) -> bool:
        return endpoint.startswith(kv_events.LOOPBACK) or is_wildcard(endpoint)

    override(ZmqEventPublisher, "_is_bind_endpoint", staticmethod(listens))


@contextmanager
def ray_on_cpus(worker: type, reserve: Callable[[Any], None]) -> Iterator[None]:
    """Inside, vLLM's Ray executor starts `worker` actors on what `reserve(parallel_config)` got.

    It names both itself, looks devices up among accelerators, and allows one to a rank.
    """
    from vllm.v1.executor import ray_executor_v2

    with (
        replaced(ray_executor_v2, "RayWorkerProc", worker),
        replaced(ray_executor_v2, "initialize_ray_cluster", reserve),
    ):
        yield


@contextmanager
def connecting_ranks(parallel: Any, rendezvous: str) -> Iterator[None]:
    """The scope in which a worker makes its process groups."""
    from cpu_backend.plugin.ranks import loopback

    with ExitStack() as scopes:
        scopes.enter_context(_one_gloo_connection())
        if loopback.on_one_host(parallel, rendezvous):
            scopes.enter_context(loopback.gloo(parallel.world_size))
            if not parallel.use_ray:  # Under Ray, the first rank has made its store already.
                meeting = importlib.import_module("torch.distributed.rendezvous")
                scopes.enter_context(replaced(meeting, "TCPStore", loopback.tcp_store))
        yield


def _one_gloo_connection() -> AbstractContextManager[None]:
    """Inside, the new process groups of a lone rank all use the connection of its world group.

    vLLM makes a dozen gloo groups even for one rank, and names their backend itself. Each has a
    thread that wakes 100 times a second and preempts the kernels' threads.
    """
    distributed, name = torch.distributed, "shared_gloo"
    new_group = distributed.new_group

    def world_connection(*_: Any) -> Any:
        return distributed.distributed_c10d._get_default_group()._get_backend(torch.device("cpu"))

    def new_shared_group(*args: Any, **kwargs: Any) -> Any:
        if distributed.get_world_size() == 1:
            kwargs["backend"] = name
            if name not in distributed.Backend.backend_list:
                distributed.Backend.register_backend(name, world_connection, devices=["cpu"])
        return new_group(*args, **kwargs)

    return replaced(distributed, "new_group", new_shared_group)
