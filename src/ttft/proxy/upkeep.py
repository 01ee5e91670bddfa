"""What the proxy does unasked: health checks, spare connections, keeping a model loaded."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from dataclasses import replace

from ttft.apis.api import Dialect
from ttft.apis.openai_chat import OPENAI_CHAT
from ttft.apis.request import Body, TextPrompt
from ttft.errors import TtftError
from ttft.net.client import Client, Page
from ttft.net.detect import detect, unloads_within
from ttft.net.dial import FailureError, connect
from ttft.net.endpoint import Endpoint, Timeouts
from ttft.proxy.upstream import Upstream
from ttft.record.record import Record
from ttft.servers.known import server_of_answer, server_owning
from ttft.servers.litellm import LITELLM
from ttft.servers.server import Server

CHECK_EVERY_S = 1.0
CHECK_TIMEOUT_S = 5.0
_MISSES_TO_EJECT = 2
_UNHEALTHY = (500, 502, 503, 504)  # Any other status shows a server, if not one with that page.
_SPARE_CONNECTIONS = 2
_IDLE_BEFORE_PING_S = 30.0


def _client(upstream: Upstream) -> Client:
    """It names a model so that detection need not choose one, and sends no key."""
    timeouts = Timeouts(connect_s=CHECK_TIMEOUT_S)
    options = replace(upstream.endpoint.options, model="any", timeouts=timeouts)
    return Client(Endpoint(options, sends_key=False))


async def identify(upstream: Upstream) -> None:
    with contextlib.suppress(TtftError):
        async with _client(upstream) as client:
            facts = (await detect(client)).facts
            signed = server_of_answer(host="", server_header=facts.server_header)
            upstream.recognise(signed.name if signed else facts.kind)


async def check_health(upstream: Upstream, needs_kind: bool) -> None:
    """A hosted API or a fallback is asked only while it is down."""
    path: str | None = None
    misses = 0
    is_ours = not (upstream.endpoint.provider or upstream.is_fallback)
    async with _client(upstream) as client:
        while True:
            was_up = upstream.replica.is_up
            if is_ours or not was_up:
                try:
                    path = path or await _path_to_poll(client, upstream)
                    page = await client.get(path)
                    why = f"A check got HTTP {page.status}." if page.status in _UNHEALTHY else None
                except FailureError:
                    why = "It does not answer."
                misses = misses + 1 if why else 0
                path = None if why else path  # It may tell more once it is back.
                if why is None:
                    if needs_kind and upstream.server is None and not was_up:
                        await identify(upstream)
                    upstream.readmit()
                elif misses >= _MISSES_TO_EJECT:
                    upstream.eject(why)
            await asyncio.sleep(CHECK_EVERY_S)


async def _path_to_poll(client: Client, upstream: Upstream) -> str:
    """The server's health page if that is known to run no model, and else its list of models."""
    address = upstream.endpoint.address
    listing_path = address.api_path(OPENAI_CHAT, OPENAI_CHAT.models_path)
    if upstream.endpoint.provider:
        return listing_path
    listing = await client.get(listing_path)
    if server := _server_of_listing(listing):
        upstream.recognise(server.name)
        return address.root_path(server.health_page) if server.health_page else listing_path
    # LiteLLM does not name itself there, and with no key it may even answer 500.
    if listing.status != 200 and LITELLM.health_page:
        gateway_path = address.root_path(LITELLM.health_page)
        if (await client.get(gateway_path)).status == 200:
            return gateway_path
    return listing_path


def _server_of_listing(page: Page) -> Server | None:
    entries = page.json_object().get("data")
    entry = entries[0] if isinstance(entries, list) and entries else None
    owner = server_owning(entry.get("owned_by")) if isinstance(entry, dict) else None
    return owner or server_of_answer(host="", server_header=page.headers.get("server"))


async def keep_connected(upstream: Upstream) -> None:
    """Servers close idle connections, some after 5 s. A request would then pay for a handshake."""
    while True:
        with contextlib.suppress(FailureError):
            for _ in range(_SPARE_CONNECTIONS - len(upstream.idle.still_open())):
                upstream.keep_connection(await connect(upstream.endpoint))
        await asyncio.sleep(CHECK_EVERY_S)


async def _ping(client: Client, server: Server | None, model: str, options: Body) -> Record:
    """The server's own time to keep a model stands, unless the next ping could come too late."""
    if not (server and server.own_api and server.keep_loaded_body):
        dialect = Dialect(OPENAI_CHAT, model)
        return await client.stream(dialect, dialect.body(TextPrompt("hi", max_tokens=1)))
    dialect = Dialect(server.own_api, model)
    body = server.keep_loaded_body(model, options)
    record = await client.stream(dialect, body)
    if await unloads_within(client, server, model, 2 * _IDLE_BEFORE_PING_S):
        return await client.stream(dialect, body | server.stay_loaded_fields)
    return record


async def keep_loaded(
    upstream: Upstream, model: str, runner_options: Callable[[], Body], warn: Callable[[str], None]
) -> None:
    """Ask for nothing, or next to nothing, whenever the server has been idle for a while."""
    has_failed = False
    async with Client(Endpoint(upstream.endpoint.options)) as client:
        while True:
            if not upstream.in_flight and time.monotonic() - upstream.used_s >= _IDLE_BEFORE_PING_S:
                record = await _ping(client, upstream.server, model, runner_options())
                failure = (
                    record.failure if record.failure and record.failure.status != 200 else None
                )
                if failure and not has_failed:
                    warn(f"Can't keep {model} loaded on {upstream.name}. {failure.message}")
                has_failed, upstream.used_s = failure is not None, time.monotonic()
            await asyncio.sleep(CHECK_EVERY_S)
