"""The HTTP routes."""

import asyncio
import hmac
import time
from collections.abc import Awaitable, Callable
from contextlib import aclosing

import msgspec
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, HTTPConnection, Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route, WebSocketRoute
from starlette.types import Receive, Scope, Send
from starlette.websockets import WebSocket

from ttft.engine.api.service import Accepted, Service
from ttft.engine.api.websocket import converse
from ttft.engine.chat.requests import MAX_BODY_BYTES, ApiError

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Tells nginx not to hold the stream back.
]
_MAX_ID_CHARS = 128
_CHAT_PATH = "/v1/chat/completions"
_GENERATION_PATHS = (_CHAT_PATH, "/v1/completions")


def _json(body: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(body), status, headers, "application/json")


def _is_chat(connection: HTTPConnection) -> bool:
    return bool(connection.scope["path"] == _CHAT_PATH)


class _Answer(Response):
    """Generates while it sends, and stops as soon as the client hangs up, streamed or not."""

    def __init__(self, service: Service, request: Request, body: bytes) -> None:
        super().__init__()
        self._service = service
        request_id = request.headers.get("x-request-id", "")[:_MAX_ID_CHARS]
        self._accepted = service.accept(body, _is_chat(request), request_id)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def answer() -> None:
            async with self._accepted as job:
                if job.prepared.body.stream:
                    await self._stream(job, send)
                else:
                    await _json(await self._service.whole(job))(scope, receive, send)

        async def until_disconnect() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        tasks = [asyncio.create_task(job) for job in (answer(), until_disconnect())]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _stream(self, job: Accepted, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        async with aclosing(self._service.chunks(job)) as chunks:
            async for chunk in chunks:
                event = b"data: %b\n\n" % msgspec.json.encode(chunk)
                await send({"type": "http.response.body", "body": event, "more_body": True})
        await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})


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


def _has_key(connection: HTTPConnection, key: str | None) -> bool:
    headers = connection.headers
    offered = (headers.get("authorization", "").partition(" ")[2], headers.get("x-api-key", ""))
    return not key or any(hmac.compare_digest(each.encode(), key.encode()) for each in offered)


async def _on_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        message = f"{error.detail}: {request.method} {request.scope['path']}"
        error = ApiError(message, status=error.status_code)
    assert isinstance(error, ApiError)
    return _json(error.body, error.status, error.headers)


def create_app(service: Service, api_key: str | None) -> Starlette:
    entry = {
        "id": service.model_name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "ttft",
        "max_model_len": service.engine.context_tokens,
    }

    async def health(_: Request) -> Response:
        if service.is_draining or not service.engine.gauges().engines_up:
            return _json({"status": "draining" if service.is_draining else "restarting"}, 503)
        return _json({"status": "ok"})

    async def models(request: Request) -> Response:
        return _json(entry if request.path_params else {"object": "list", "data": [entry]})

    async def metrics(_: Request) -> Response:
        return Response(service.metrics.page(), media_type=CONTENT_TYPE_LATEST)

    async def generate(request: Request) -> Response:
        return _Answer(service, request, await _read_body(request))

    async def generate_over_socket(socket: WebSocket) -> None:
        # Browsers let any page open a WebSocket and read from it, unlike a fetch.
        origin = socket.headers.get("origin", "").partition("://")[2]
        is_foreign = "origin" in socket.headers and origin != socket.headers.get("host")
        if is_foreign or not _has_key(socket, api_key):
            await socket.close()
        else:
            await converse(service, socket, _is_chat(socket))

    def guarded(path: str, answer: Callable[[Request], Awaitable[Response]], method: str) -> Route:
        async def checked(request: Request) -> Response:
            if not _has_key(request, api_key):
                raise ApiError("The API key is missing or wrong.", None, 401, "invalid_api_key")
            return await answer(request)

        return Route(path, checked, methods=[method])

    routes: list[BaseRoute] = [
        Route("/health", health),
        guarded("/metrics", metrics, "GET"),
        guarded("/v1/models", models, "GET"),
        guarded("/v1/models/{name:path}", models, "GET"),
        *(guarded(path, generate, "POST") for path in _GENERATION_PATHS),
        *(WebSocketRoute(path, generate_over_socket) for path in _GENERATION_PATHS),
    ]
    return Starlette(
        routes=routes, exception_handlers={ApiError: _on_error, HTTPException: _on_error}
    )
