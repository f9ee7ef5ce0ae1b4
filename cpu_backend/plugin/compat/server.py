"""Patches of vLLM's HTTP server. They import it, so they are applied only where it is used."""

import functools
import threading
from typing import Any

from cpu_backend.plugin.compat.patching import override


@functools.cache
def install() -> None:
    _bound_fan_out()
    _refuse_scaling()
    _fail_with_the_engine()
    _fail_with_a_headless_engine()


def _bound_fan_out() -> None:
    """Check each parsed request before its prompts are rendered.

    Every route begins by checking the model's name. Middleware would see only the raw body, and
    the platform's hook only one prompt at a time.
    """
    from vllm.entrypoints.pooling.base.serving import PoolingBaseServing
    from vllm.entrypoints.serve.engine.serving import BaseServing

    from cpu_backend.plugin.server.limits import check_fan_out

    def bounded(check_model: Any) -> Any:
        @functools.wraps(check_model)
        async def check(serving: Any, request: Any) -> Any:
            check_fan_out(request)
            return await check_model(serving, request)

        return check

    for serving in (BaseServing, PoolingBaseServing):
        override(serving, "_check_model", bounded(serving._check_model))


def _refuse_scaling() -> None:
    """/scale_elastic_ep makes metrics for any number of engines before it finds that it cannot."""
    from vllm.v1.engine.async_llm import AsyncLLM

    async def refuse(*args: Any, **kwargs: Any) -> None:
        raise ValueError(
            "cpu-backend cannot change the number of replicas while it runs. Start the server "
            "again with another --data-parallel-size."
        )

    override(AsyncLLM, "scale_elastic_ep", refuse)


def _fail_with_the_engine() -> None:
    """vLLM stops a server whose engine has died, but with status 0, so nothing restarts it."""
    from vllm.entrypoints.launchers.launcher import NoSignalServer
    from vllm.v1.engine.exceptions import EngineDeadError

    serve = NoSignalServer.serve

    @functools.wraps(serve)
    async def serve_or_fail(server: Any, *args: Any, **kwargs: Any) -> None:
        state = server.config.app.state  # The app has dropped it by the end.
        await serve(server, *args, **kwargs)
        engine = getattr(state, "engine_client", None)
        if engine is not None and engine.errored and not state.draining:
            raise EngineDeadError

    override(NoSignalServer, "serve", serve_or_fail)


def _fail_with_a_headless_engine() -> None:
    """The same holds for --headless, the only mode that watches engines from the main thread."""
    from vllm.v1.engine.exceptions import EngineDeadError
    from vllm.v1.engine.utils import CoreEngineProcManager

    watch = CoreEngineProcManager.monitor_engine_liveness

    @functools.wraps(watch)
    def watch_or_fail(manager: Any) -> None:
        watch(manager)
        if manager.failed_proc_name and threading.current_thread() is threading.main_thread():
            raise EngineDeadError

    override(CoreEngineProcManager, "monitor_engine_liveness", watch_or_fail)
