"""Runs the router and its models until it is told to stop."""

import asyncio
import logging
import signal
import socket
import tempfile
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import uvicorn
from starlette.middleware.cors import CORSMiddleware

from cpu_backend.plugin.member import Member
from cpu_backend.router.app import Router
from cpu_backend.router.backend import Backend
from cpu_backend.router.budget import Budget
from cpu_backend.router.models_file import Entry
from cpu_backend.router.pool import Model, Pool

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Port:
    listener: socket.socket
    """It is bound, and begins to listen once all models have started."""
    keys: Sequence[str]
    origins: Sequence[str]
    uvicorn_options: dict[str, Any]


class _Server(uvicorn.Server):
    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        """uvicorn would raise the signal again, before the models have been stopped."""
        return nullcontext()


async def serve(
    entries: Sequence[Entry], members: Sequence[Member], budget: Budget, port: Port
) -> None:
    with tempfile.TemporaryDirectory(prefix="vllm") as folder:
        models = []
        for number, (entry, planned) in enumerate(zip(entries, members, strict=True)):
            share = budget.shares[entry.name]
            backend = Backend(planned, share, Path(folder, str(number)))
            sizes = (share, planned.resting_bytes)
            models.append(Model(entry.name, backend, *sizes, entry.idle_seconds))
        pool = Pool(models, budget.available)
        app = CORSMiddleware(Router(pool, port.keys), port.origins, ["*"], ["*"])
        server = _Server(uvicorn.Config(app, lifespan="off", ws="none", **port.uvicorn_options))
        starting = asyncio.create_task(pool.start())

        def stop() -> None:
            starting.cancel()
            server.force_exit, server.should_exit = server.should_exit, True

        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop)
        try:
            with suppress(asyncio.CancelledError):
                await starting
                address = port.listener.getsockname()[:2]
                logger.info("Serving %s on %s, port %d", ", ".join(budget.shares), *address)
                await server.serve([port.listener])
        finally:
            await pool.stop()
