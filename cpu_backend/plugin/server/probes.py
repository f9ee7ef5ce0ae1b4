"""Makes /health and /metrics tell the truth, and turns away requests that would get no answer."""

from http import HTTPStatus

from prometheus_client import CONTENT_TYPE_LATEST
from starlette._utils import get_route_path
from starlette.concurrency import run_in_threadpool
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from cpu_backend.plugin.server import metrics
from cpu_backend.plugin.server.errors import error_response
from cpu_backend.plugin.server.monitor import EngineMonitor

_SLEEP_ROUTES = ("/sleep", "/release_kv_cache_memory", "/wake_up")
_SCRAPE_PATIENCE_SECONDS = 0.5  # A longer step leaves the scrape with the last figures.


def unavailable(message: str) -> Response:
    return error_response(HTTPStatus.SERVICE_UNAVAILABLE, message)


class Probes:
    """ASGI middleware. The app's state has no monitor in a server that has no engine."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        state = getattr(scope["app"], "state", None)
        monitor: EngineMonitor | None = getattr(state, "engine_monitor", None)
        if scope["type"] != "http" or monitor is None:
            return await self._app(scope, receive, send)
        path = get_route_path(scope).removesuffix("/")
        answer: ASGIApp = self._app
        if path == "/metrics":
            await monitor.refresh(_SCRAPE_PATIENCE_SECONDS)
            text = await run_in_threadpool(metrics.render, monitor.ranks)
            answer = Response(text, media_type=CONTENT_TYPE_LATEST)
        elif path != "/version" and monitor.is_draining():
            answer = unavailable("The server is shutting down. Send the request to another.")
        elif path != "/version" and monitor.is_stuck:
            answer = unavailable("The engine does not answer. Restart the server.")
        elif path in _SLEEP_ROUTES:
            send = _after_refreshing(monitor, send)
        elif monitor.is_asleep and scope["method"] == "POST":
            await monitor.refresh()  # Another of several API servers may have woken it.
        return await answer(scope, receive, send)


def _after_refreshing(monitor: EngineMonitor, send: Send) -> Send:
    """By the time that the client hears of a sleep, its next request is turned away."""

    async def delayed(message: Message) -> None:
        if message["type"] == "http.response.start":
            await monitor.refresh()
        await send(message)

    return delayed
