"""The one port: its key, the routes that speak for all models, and the choice of a model."""

import asyncio
import json
import secrets
from collections.abc import Sequence
from contextlib import suppress
from http import HTTPStatus

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from cpu_backend.host.access import OPEN_ROUTES
from cpu_backend.host.versions import version_of
from cpu_backend.plugin.server.errors import error_response
from cpu_backend.router import metrics, proxy
from cpu_backend.router.pool import Model, Pool


class Router:
    """An ASGI app."""

    def __init__(self, pool: Pool, keys: Sequence[str]) -> None:
        self._pool, self._keys = pool, [key.encode() for key in keys]
        self._routes = {
            "/health": self._health,
            "/ping": self._health,
            "/metrics": self._metrics,
            "/v1/models": self._list,
            "/version": self._version,
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, path = Request(scope, receive), scope["path"].removesuffix("/")
        try:
            if path not in OPEN_ROUTES and not self._has_key(request):
                response: Response = JSONResponse({"error": "Unauthorized"}, 401)
            elif path in self._routes:
                response = await self._routes[path](request)
            else:
                model = await self._find(await _named_in(request))
                return await proxy.forward(self._pool, model, request, send)
        except HTTPException as error:
            response = error_response(HTTPStatus(error.status_code), error.detail)
        except ClientDisconnect:
            return None
        return await response(scope, receive, send)

    def _has_key(self, request: Request) -> bool:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        matches = [secrets.compare_digest(given.encode("latin-1"), key) for key in self._keys]
        return not self._keys or (scheme.lower() == "bearer" and any(matches))

    async def _find(self, name: str | None) -> Model:
        if not name and len(self._pool.models) == 1:
            return self._pool.models[0]
        if name and name not in self._by_name():
            await self._refresh_cards()  # An adapter may have been loaded.
        known = self._by_name()
        if name in known:
            return known[name]
        choice = f"Set `model`, in the body or the query, to one of: {', '.join(known)}."
        if not name:
            raise HTTPException(HTTPStatus.BAD_REQUEST, f"The request names no model. {choice}")
        raise HTTPException(HTTPStatus.NOT_FOUND, f"There is no model {name[:200]!r}. {choice}")

    def _by_name(self) -> dict[str, Model]:
        """An adapter that was loaded later cannot take a model's name."""
        models = self._pool.models
        known = {card["id"]: model for model in models for card in model.backend.cards}
        return known | {name: m for m in models for name in m.backend.planned.command.names}

    async def _refresh_cards(self) -> None:
        await asyncio.gather(*(m.backend.refresh_cards() for m in self._pool.models if m.is_up))

    async def _list(self, request: Request) -> Response:
        await self._refresh_cards()
        cards = [card for model in self._pool.models for card in model.backend.cards]
        return JSONResponse({"object": "list", "data": cards})

    async def _health(self, request: Request) -> Response:
        """It needs no key, so it names no model. One that is down must not get all restarted."""
        models = self._pool.models
        if (name := request.query_params.get("model")) is not None:
            models = [model for model in models if model.name == name]
        is_up = any(model.is_up for model in models)
        return Response(status_code=HTTPStatus.OK if is_up else HTTPStatus.SERVICE_UNAVAILABLE)

    async def _metrics(self, request: Request) -> Response:
        models = [model for model in self._pool.models if model.is_up]
        answers = await asyncio.gather(*(model.backend.get("/metrics") for model in models))
        pages = {
            model.name: await answer.text()
            for model, answer in zip(models, answers, strict=True)
            if answer is not None and answer.ok
        }
        page = await asyncio.to_thread(metrics.merge, pages, self._pool.models)
        return Response(page, media_type=CONTENT_TYPE_LATEST)

    async def _version(self, request: Request) -> Response:
        return JSONResponse({"version": version_of("vllm")})


async def _named_in(request: Request) -> str | None:
    body, name = await request.body(), request.query_params.get("model")
    if name or not body:
        return name
    found: object = None
    if request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        with suppress(MultiPartException, ValueError):
            async with request.form() as form:
                found = form.get("model")
    else:
        try:
            fields = json.loads(body)
        except (ValueError, RecursionError) as error:
            raise HTTPException(HTTPStatus.BAD_REQUEST, f"The body is not JSON: {error}") from None
        found = fields.get("model") if isinstance(fields, dict) else None
    return found if isinstance(found, str) else None
