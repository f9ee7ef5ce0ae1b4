"""Passes one request to a model's server, and its answer back as that comes."""

import asyncio
import json
from collections.abc import Iterable
from contextlib import suppress
from http import HTTPStatus

from starlette.requests import Request
from starlette.types import Send
from yarl import URL

from cpu_backend.plugin.member import ORDER_HEADER
from cpu_backend.plugin.server.errors import error_body, error_response
from cpu_backend.router.backend import FAULTS
from cpu_backend.router.pool import Model, Pool, Unavailable

_READER_SECONDS = 60
_HOP_BY_HOP = {"connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade"}
# The router has dealt with the origin and the body, and it alone may give orders.
_NOT_INWARDS = _HOP_BY_HOP | {"origin", "content-length", "expect", ORDER_HEADER}
_NOT_OUTWARDS = _HOP_BY_HOP | {"date", "server"}


async def forward(pool: Pool, model: Model, request: Request, send: Send) -> None:
    """The body has been read. If the client hangs up, so do we, and vLLM aborts the request."""
    async with asyncio.TaskGroup() as tasks:
        relay = tasks.create_task(_relay(pool, model, request, send))
        hang_up = tasks.create_task(_until_disconnected(request))
        relay.add_done_callback(lambda _: hang_up.cancel())
        hang_up.add_done_callback(lambda _: relay.cancel())


async def _until_disconnected(request: Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass


async def _relay(pool: Pool, model: Model, request: Request, send: Send) -> None:
    path, query = (request.scope[part].decode("latin-1") for part in ("raw_path", "query_string"))
    url = URL.build(path=path, query_string=query, encoded=True)
    headers = [(name, value) for name, value in request.headers.items() if name not in _NOT_INWARDS]
    body, kind = await request.body(), None
    try:
        async with (
            pool.using(model),
            model.backend.session.request(
                request.method, url, headers=headers, data=body, allow_redirects=False
            ) as answer,
        ):
            kind, outwards = answer.content_type, _outwards(answer.raw_headers)
            await send(
                {"type": "http.response.start", "status": answer.status, "headers": outwards}
            )
            async for chunk in answer.content.iter_any():
                if not await _deliver(chunk, send):
                    return
        await send({"type": "http.response.body"})
    except (Unavailable, *FAULTS):
        status = HTTPStatus.SERVICE_UNAVAILABLE
        message = f"The server of {model.name} has ended, and is being restarted. Try again soon."
        if kind is None:
            await error_response(status, message)(request.scope, request.receive, send)
        elif kind == "text/event-stream":  # Any other answer is cut off, which its client notices.
            event = f"\n\ndata: {json.dumps(error_body(status, message))}\n\n"
            await send({"type": "http.response.body", "body": event.encode()})


async def _deliver(chunk: bytes, send: Send) -> bool:
    """A client that has stopped reading would keep its model awake, and others asleep."""
    with suppress(TimeoutError):
        async with asyncio.timeout(_READER_SECONDS):
            await send({"type": "http.response.body", "body": chunk, "more_body": True})
            return True
    return False


def _outwards(headers: Iterable[tuple[bytes, bytes]]) -> list[tuple[bytes, bytes]]:
    lowered = ((name.lower(), value) for name, value in headers)
    return [(name, value) for name, value in lowered if name.decode() not in _NOT_OUTWARDS]
