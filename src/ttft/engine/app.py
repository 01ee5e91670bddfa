"""The HTTP routes."""

import asyncio
import time
from collections.abc import Awaitable
from contextlib import aclosing

import msgspec
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from ttft.engine.requests import MAX_BODY_BYTES, ApiError
from ttft.engine.service import Prepared, Service

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Tells nginx not to hold the stream back.
]


def _json(body: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(body), status, media_type="application/json")


def _event(body: object) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(body)


class _Answer(Response):
    """Generates while it sends, and stops as soon as the client hangs up, streamed or not."""

    def __init__(self, service: Service, prepared: Prepared) -> None:
        super().__init__()
        self._service, self._prepared = service, prepared

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def until_disconnect() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        answer = (
            self._stream(send) if self._prepared.body.stream else self._whole(scope, receive, send)
        )
        await first_of(answer, until_disconnect())

    async def _whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            response = _json(await self._service.whole(self._prepared))
        except ApiError as error:
            response = _json(error.body, error.status)
        await response(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        ending = b"data: [DONE]\n\n"
        try:
            async with aclosing(self._service.chunks(self._prepared)) as chunks:
                async for chunk in chunks:
                    await send(
                        {"type": "http.response.body", "body": _event(chunk), "more_body": True}
                    )
        except ApiError as error:
            ending = _event(error.body)
        await send({"type": "http.response.body", "body": ending})


async def first_of(*jobs: Awaitable[None]) -> None:
    """Run until one job ends, then cancel the rest."""
    tasks = [asyncio.ensure_future(job) for job in jobs]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        done.pop().result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def _read_body(request: Request) -> bytes:
    too_large = ApiError(
        f"The body is larger than the limit of {MAX_BODY_BYTES >> 20} MiB.", status=413
    )
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    try:
        async for part in request.stream():
            body += part
            if len(body) > MAX_BODY_BYTES:
                raise too_large
    except ClientDisconnect:
        raise ApiError("The body was cut short.") from None
    return bytes(body)


def create_app(service: Service) -> Starlette:
    entry = {
        "id": service.model_name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "ttft",
        "max_model_len": service.engine.context_tokens,
    }

    async def health(_: Request) -> Response:
        return _json({"status": "ok"})

    async def models(_: Request) -> Response:
        return _json({"object": "list", "data": [entry]})

    async def generate(request: Request) -> Response:
        is_chat = request.url.path.endswith("/chat/completions")
        return _Answer(service, await service.prepare(await _read_body(request), is_chat))

    async def on_error(request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            error = ApiError(
                f"{error.detail}: {request.method} {request.url.path}", status=error.status_code
            )
        assert isinstance(error, ApiError)
        return _json(error.body, error.status)

    routes = [
        Route("/health", health),
        Route("/v1/models", models),
        Route("/v1/chat/completions", generate, methods=["POST"]),
        Route("/v1/completions", generate, methods=["POST"]),
    ]
    return Starlette(
        routes=routes, exception_handlers={ApiError: on_error, HTTPException: on_error}
    )
