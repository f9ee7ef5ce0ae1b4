"""Lets the router put a model to sleep and wake it. vLLM has routes for that only in dev mode."""

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from cpu_backend.plugin.member import ORDER_HEADER


class SleepControl:
    """ASGI middleware, for a server on a private socket."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        order = scope["type"] == "http" and Headers(scope=scope).get(ORDER_HEADER)
        if not order:
            return await self._app(scope, receive, send)
        state = scope["app"].state
        engine = state.engine_client  # A background response has no client, and may still run.
        await (engine.sleep(mode="wait") if order == "sleep" else engine.wake_up())
        await state.engine_monitor.refresh()  # An older question may still have been open.
        await state.engine_monitor.refresh()
        return await Response()(scope, receive, send)
