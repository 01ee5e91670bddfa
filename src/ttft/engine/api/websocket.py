"""Answers over a WebSocket: a message is a request's body, and each chunk comes back as one.

`[DONE]` ends every answer, an error too. Requests on one socket are answered in turn.
"""

import asyncio
import contextlib

import msgspec
from starlette.websockets import WebSocket, WebSocketDisconnect

from ttft.apis.serving import ApiError, Serving
from ttft.engine.api.service import Arrival, Service
from ttft.engine.chat.requests import MAX_BODY_BYTES, Json
from ttft.mend.caller import caller_of

_MAX_WAITING_MESSAGES = 8
_POLICY_VIOLATION = 1008


async def converse(service: Service, socket: WebSocket, route: type[Serving]) -> None:
    await socket.accept()
    bodies: asyncio.Queue[bytes] = asyncio.Queue(_MAX_WAITING_MESSAGES)
    answering = asyncio.create_task(_answer_each(service, socket, route, bodies))
    try:  # Reading goes on during an answer, as that is how a hang-up shows.
        while (message := await socket.receive())["type"] == "websocket.receive":
            body = message.get("bytes") or (message.get("text") or "").encode()
            bodies.put_nowait(body[: MAX_BODY_BYTES + 1])
    except asyncio.QueueFull:
        await socket.close(_POLICY_VIOLATION, "too many requests are waiting on this socket")
    finally:
        answering.cancel()
        # Granian raises a RuntimeError for a send that crosses the client's close.
        with contextlib.suppress(asyncio.CancelledError, WebSocketDisconnect, RuntimeError):
            await answering


async def _answer_each(
    service: Service, socket: WebSocket, route: type[Serving], bodies: asyncio.Queue[bytes]
) -> None:
    async def send(chunk: Json) -> None:
        await socket.send_text(msgspec.json.encode(chunk).decode())

    caller = caller_of(socket.scope["query_string"], socket.headers.raw)
    while True:
        body = await bodies.get()
        try:
            if len(body) > MAX_BODY_BYTES:
                limit = f"the limit of {MAX_BODY_BYTES >> 20} MiB"
                raise ApiError(f"The message is larger than {limit}.", status=413)
            async with (
                service.accept(Arrival(route, body, caller=caller)) as job,
                contextlib.aclosing(service.chunks(job)) as chunks,
            ):
                async for chunk in chunks:
                    await send(chunk)
        except ApiError as error:
            await send({"error": {**route.error_body(error)["error"], "status": error.status}})
        await socket.send_text("[DONE]")
