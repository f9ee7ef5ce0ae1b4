"""Wrappers of vLLM's HTTP server. patches.py gives the reasons."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING

from cpu_backend.plugin.compat.patching import Original
from cpu_backend.plugin.server import heap

if TYPE_CHECKING:
    from vllm.entrypoints.launchers.launcher import NoSignalServer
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

    heap.return_large_blocks()
    state = server.config.app.state  # The app has dropped it by the end.
    await serve(server, *args, **kwargs)
    engine = getattr(state, "engine_client", None)
    if engine is not None and engine.errored and not state.draining:
        raise EngineDeadError


def fail_with_a_headless_engine(watch: Original, manager: CoreEngineProcManager) -> None:
    """--headless is the only mode that watches engines from the main thread."""
    from vllm.v1.engine.exceptions import EngineDeadError

    watch(manager)
    if manager.failed_proc_name and threading.current_thread() is threading.main_thread():
        raise EngineDeadError
