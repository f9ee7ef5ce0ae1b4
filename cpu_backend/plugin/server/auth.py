"""Requires the API key on every route but a few. vLLM requires it under only a few prefixes."""

from starlette._utils import get_route_path
from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send
from vllm import envs
from vllm.entrypoints.serve.middleware.authenticate import AuthenticationMiddleware

from cpu_backend.host.access import OPEN_ROUTES


class RequireKey:
    """ASGI middleware. vLLM passes it no arguments, so it finds the keys in the app's state."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._verifier: AuthenticationMiddleware | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or self._admits(scope):
            await self._app(scope, receive, send)
        else:
            await JSONResponse({"error": "Unauthorized"}, 401)(scope, receive, send)

    def _admits(self, scope: Scope) -> bool:
        if self._verifier is None:
            keys = scope["app"].state.args.api_key or [envs.VLLM_API_KEY]
            self._verifier = AuthenticationMiddleware(self._app, list(filter(None, keys)))
        if not self._verifier.api_tokens:
            return True
        if get_route_path(scope).removesuffix("/") in OPEN_ROUTES:
            return True
        headers = Headers(scope=scope)
        return _is_preflight(scope, headers) or self._verifier.verify_token(headers)


def _is_preflight(scope: Scope, headers: Headers) -> bool:
    """A browser sends these without the key. The CORS middleware answers them, and no route."""
    asks = "origin" in headers and "access-control-request-method" in headers
    return asks and scope.get("method") == "OPTIONS"
