"""Wrappers of vLLM's HTTP server. patches.py gives the reasons."""

from __future__ import annotations

import asyncio
import os
import resource
import socket
import threading
from http import HTTPStatus
from typing import TYPE_CHECKING

from cpu_backend.plugin.compat.patching import Original
from cpu_backend.plugin.server import footprint

if TYPE_CHECKING:
    from vllm.entrypoints.launchers.launcher import NoSignalServer
    from vllm.v1.engine.async_llm import AsyncLLM
    from vllm.v1.engine.utils import CoreEngineProcManager


async def bound_fan_out(check_model: Original, serving: object, request: object) -> object:
    """Check each parsed request before its prompts are rendered."""
    from cpu_backend.plugin.server.limits import check_fan_out

    check_fan_out(request)
    return await check_model(serving, request)


async def refuse_scaling(*args: object, **kwargs: object) -> None:
    raise ValueError(
        "cpu-backend cannot change the number of replicas while it runs. Start the server again "
        "with another --data-parallel-size."
    )


async def run_beside_the_engine(
    serve: Original, server: NoSignalServer, *args: object, **kwargs: object
) -> None:
    from vllm.v1.engine.exceptions import EngineDeadError

    from cpu_backend.plugin.server.monitor import EngineMonitor

    footprint.end_imports()  # Unless a fork has done so.
    footprint.drop_gpu_code()
    footprint.return_large_blocks()
    state = server.config.app.state  # The app has dropped it by the end.
    if (engine := getattr(state, "engine_client", None)) is None:
        return await serve(server, *args, **kwargs)
    state.engine_monitor = engine.monitor = EngineMonitor(engine, lambda: state.draining)
    watching = asyncio.create_task(engine.monitor.watch())
    try:
        await serve(server, *args, **kwargs)
    finally:
        watching.cancel()
    if engine.errored and not state.draining:
        raise EngineDeadError
    return None


def refuse_while_asleep(check: Original, engine: AsyncLLM, *args: object, **kwargs: object) -> None:
    from vllm.exceptions import GracefulHTTPError

    if (monitor := getattr(engine, "monitor", None)) and monitor.is_asleep:
        message = "The model is asleep. Send the request again after POST /wake_up."
        raise GracefulHTTPError(message, HTTPStatus.SERVICE_UNAVAILABLE)
    check(engine, *args, **kwargs)


def keep_socket_from_engines(
    bind: Original, *args: object, **kwargs: object
) -> tuple[str, socket.socket]:
    address, listener = bind(*args, **kwargs)
    os.register_at_fork(after_in_child=listener.close)
    return address, listener


def raise_file_limit(set_limit: Original, wanted: int = 65535) -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    set_limit(wanted if most == resource.RLIM_INFINITY else min(wanted, most))


def fail_with_a_headless_engine(watch: Original, manager: CoreEngineProcManager) -> None:
    """--headless is the only mode that watches engines from the main thread."""
    from vllm.v1.engine.exceptions import EngineDeadError

    watch(manager)
    if manager.failed_proc_name and threading.current_thread() is threading.main_thread():
        raise EngineDeadError
