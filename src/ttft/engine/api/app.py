"""The HTTP routes."""

import asyncio
import hmac
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import cache, partial

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, HTTPConnection, Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import BaseRoute, Route, WebSocketRoute
from starlette.websockets import WebSocket

from ttft.apis.anthropic import MessagesServing
from ttft.apis.known import SERVED
from ttft.apis.ollama import OllamaChatServing, ollama_pages
from ttft.apis.openai_chat import ChatServing
from ttft.apis.openai_completions import CompletionsServing
from ttft.apis.serving import ApiError, Serving
from ttft.engine.api.answering import AnswerResponse, json_response
from ttft.engine.api.card import card_of
from ttft.engine.api.service import Arrival, Service
from ttft.engine.api.websocket import converse
from ttft.engine.chat.requests import MAX_BODY_BYTES, Json
from ttft.mend.caller import caller_of

_MAX_ID_CHARS = 128
_OVER_WEBSOCKETS = (ChatServing, CompletionsServing)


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


def _spoken(request: Request) -> type[Serving]:
    """Whose errors and listings the client expects."""
    path = request.scope["path"]
    if path.startswith(MessagesServing.path) or "anthropic-version" in request.headers:
        return MessagesServing
    return OllamaChatServing if path.startswith("/api/") else ChatServing


async def _on_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        message = f"{error.detail}: {request.method} {request.scope['path']}"
        error = ApiError(message, status=error.status_code)
    assert isinstance(error, ApiError)
    return json_response(_spoken(request).error_body(error), error.status, error.headers)


def create_app(service: Service, api_key: str | None, origins: Sequence[str]) -> Starlette:
    """Pages of those origins may use it from a browser."""
    name, context_tokens = service.model_name, service.engine.context_tokens
    entry = {
        "id": name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "ttft",
        "max_model_len": context_tokens,
    }

    async def greeting(_: Request) -> Response:
        return PlainTextResponse("ttft serve is running")  # Ollama's clients ask here first.

    async def health(_: Request) -> Response:
        if service.is_draining or not service.engine.gauges().engines_up:
            status = "draining" if service.is_draining else "restarting"
            return json_response({"status": status}, 503)
        return json_response({"status": "ok"})

    async def models(request: Request) -> Response:
        own = entry | _spoken(request).listing_fields(name)
        return json_response(own if request.path_params else {"object": "list", "data": [own]})

    @cache
    def pages() -> dict[str, Json]:
        return ollama_pages(card_of(service.engine.model, name, context_tokens))

    async def ollama_page(request: Request) -> Response:
        return json_response((await asyncio.to_thread(pages))[request.scope["path"]])

    async def metrics(_: Request) -> Response:
        return Response(service.metrics.page(), media_type=CONTENT_TYPE_LATEST)

    async def count_tokens(route: type[Serving], request: Request) -> Response:
        raw = await _read_body(request)
        tokens = await asyncio.to_thread(service.count_tokens, route, raw)
        return json_response(route.count_body(tokens))

    async def generate(route: type[Serving], request: Request) -> Response:
        request_id = request.headers.get("x-request-id", "")[:_MAX_ID_CHARS]
        raw = await _read_body(request)
        caller = caller_of(request.scope["query_string"], request.headers.raw)
        return AnswerResponse(service, Arrival(route, raw, request_id, caller))

    async def generate_over_socket(route: type[Serving], socket: WebSocket) -> None:
        # Browsers let any page open a WebSocket and read from it, unlike a fetch.
        origin = socket.headers.get("origin")
        is_own = origin is None or origin.partition("://")[2] == socket.headers.get("host")
        if (is_own or origin in origins or "*" in origins) and _has_key(socket, api_key):
            await converse(service, socket, route)
        else:
            await socket.close()

    def guarded(path: str, answer: Callable[[Request], Awaitable[Response]], method: str) -> Route:
        async def checked(request: Request) -> Response:
            if not _has_key(request, api_key):
                raise ApiError("The API key is missing or wrong.", None, 401, "invalid_api_key")
            return await answer(request)

        return Route(path, checked, methods=[method])

    routes: list[BaseRoute] = [
        Route("/", greeting),
        Route("/health", health),
        guarded("/metrics", metrics, "GET"),
        guarded("/v1/models", models, "GET"),
        guarded("/v1/models/{name:path}", models, "GET"),
        *(guarded(r.count_path, partial(count_tokens, r), "POST") for r in SERVED if r.count_path),
        *(guarded(f"/api/{page}", ollama_page, "GET") for page in ("version", "tags", "ps")),
        guarded("/api/show", ollama_page, "POST"),
        *(guarded(route.path, partial(generate, route), "POST") for route in SERVED),
        *(WebSocketRoute(r.path, partial(generate_over_socket, r)) for r in _OVER_WEBSOCKETS),
    ]
    cors = Middleware(
        CORSMiddleware,
        allow_origins=origins,
        allow_methods=["GET", "POST"],
        allow_headers=["*"],
        allow_private_network=True,
        expose_headers=["retry-after"],
    )
    return Starlette(
        routes=routes,
        middleware=[cors] if origins else [],
        exception_handlers={ApiError: _on_error, HTTPException: _on_error},
    )
