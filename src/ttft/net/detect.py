"""Finding out which server, API and model are behind a URL, without generating anything."""

import contextlib
import re
from dataclasses import dataclass
from datetime import UTC, datetime

from ttft.apis.api import Api, Dialect
from ttft.apis.known import APIS
from ttft.apis.openai_chat import OPENAI_CHAT
from ttft.apis.refusal import not_a_stream, status_failure
from ttft.apis.request import Body
from ttft.errors import EndpointError, InputError
from ttft.net.client import Client, Page
from ttft.net.dial import FailureError
from ttft.record.record import FailureKind
from ttft.record.run import ServerFacts
from ttft.servers.known import SERVERS, UNKNOWN, server_named, server_owning
from ttft.servers.server import Server, positive_count

_CONTEXT_FIELDS = (
    "max_model_len",
    "context_length",
    "context_window",
    "inputTokenLimit",
    "max_input_tokens",
)
_NO_PAGE = Page(0, {}, b"", 0.0)
_LISTED_MODELS = 12


@dataclass(slots=True)
class Detected:
    dialect: Dialect
    facts: ServerFacts
    api_is_a_guess: bool


async def detect(client: Client) -> Detected:
    endpoint, address = client.endpoint, client.endpoint.address
    api = endpoint.options.api or address.api
    model = endpoint.options.model or address.model
    server = endpoint.provider or UNKNOWN
    if endpoint.provider and not api:
        api = OPENAI_CHAT if "/openai" in address.base_path else server.own_api or OPENAI_CHAT

    path = _listing_path(client, api or OPENAI_CHAT)
    page = await _first_page(client, path, api, model)
    models = _entries(page)
    version = None
    if not endpoint.provider and page is not _NO_PAGE:
        server, version = await _identify(client, models)
        if not api and server.own_api:
            api = OPENAI_CHAT if address.is_versioned else server.own_api
        if not api and not models:
            api, models = await _other_listings(client)
        elif not api:
            api = next((each for each in APIS if each.is_own_listing(models[0])), None)

    loaded = [_name(entry) for entry in models if _is_loaded(entry)]
    if server.loaded_models_page:
        loaded = list(map(_name, _entries(await _root_page(client, server.loaded_models_page))))
    if model is None:
        if not models and not loaded:
            raise _no_listing(client, page, path)
        model = _choose_model(client, [_name(entry) for entry in models], loaded)

    entry = next((entry for entry in models if _name(entry) == model), {})
    context_sizes = (positive_count(entry.get(name)) for name in _CONTEXT_FIELDS)
    facts = ServerFacts(
        kind=server.name,
        version=version,
        server_header=_text(client, page.headers.get("server")),
        context_tokens=next(filter(None, context_sizes), None),
        model_context_tokens=_trained_context_tokens(entry),
    )
    if server.loaded_models_page:
        facts.was_loaded = any(server.is_same_model(name, model) for name in loaded)
    return Detected(server.dialect(api or OPENAI_CHAT, model), facts, api_is_a_guess=api is None)


async def read_settings(client: Client, detected: Detected) -> None:
    """Add what a server tells of its settings. Some tell only once the model is loaded."""
    facts = detected.facts
    server = server_named(facts.kind)
    if server.settings_page and server.read_settings:
        page = (await _root_page(client, server.settings_page)).json_object()
        server.read_settings(page, detected.dialect.model, datetime.now(UTC), facts)
        facts.version = _text(client, facts.version)
    if server.model_page and server.read_model:
        path = client.endpoint.address.root_path(server.model_page)
        with contextlib.suppress(FailureError):
            described = await client.get(path, query={"model": detected.dialect.model})
            server.read_model(described.json_object(), facts)


async def unloads_within(client: Client, server: Server, model: str, seconds: float) -> bool:
    """Whether the server says that it has unloaded the model, or soon will."""
    if not (server.loaded_models_page and server.read_settings):
        return False
    page = await _root_page(client, server.loaded_models_page)
    if page.json_object().get("models") == []:
        return True
    facts = ServerFacts()
    server.read_settings(page.json_object(), model, datetime.now(UTC), facts)
    return facts.unloads_after_s is not None and facts.unloads_after_s < seconds


async def _first_page(client: Client, path: str, api: Api | None, model: str | None) -> Page:
    try:
        return await client.get(path, api)
    except FailureError as error:
        endpoint = client.endpoint
        reached = error.failure.kind in (FailureKind.CUT, FailureKind.FIRST_TOKEN_TIMEOUT)
        if model is None and error.failure.kind is FailureKind.FIRST_TOKEN_TIMEOUT:
            url = endpoint.address.public_url
            raise EndpointError(f"{url} connects but does not answer.") from None
        if model is None or not (reached or api):
            raise EndpointError(endpoint.redact(error.failure.message)) from None
        return _NO_PAGE  # Requests will meet the same fault, and record it.


async def _identify(client: Client, models: list[Body]) -> tuple[Server, str | None]:
    """The server, and its version if that is what gave it away."""
    for entry in models:
        if owner := server_owning(entry.get("owned_by")):
            return owner, None
    for server in SERVERS:
        if server.version_page:
            page = (await _root_page(client, server.version_page)).json_object()
            if list(page) == ["version"]:
                return server, _text(client, page["version"])
    return UNKNOWN, None


def _listing_path(client: Client, api: Api) -> str:
    return client.endpoint.address.api_path(api, api.models_path)


async def _other_listings(client: Client) -> tuple[Api | None, list[Body]]:
    for api in APIS:
        if f"{api.version or ''}{api.models_path}" == "/v1/models":  # It was asked for first.
            continue
        if models := _entries(await _try_get(client, _listing_path(client, api), api)):
            return api, models
    return None, []


async def _try_get(client: Client, path: str, api: Api | None = None) -> Page:
    try:
        return await client.get(path, api)
    except FailureError:
        return _NO_PAGE


async def _root_page(client: Client, path: str) -> Page:
    return await _try_get(client, client.endpoint.address.root_path(path))


def _entries(page: Page) -> list[Body]:
    listing = page.json_object()
    entries = listing.get("data") or listing.get("models")
    if not isinstance(entries, list):
        return []
    return [entry for entry in entries if isinstance(entry, dict) and _name(entry)]


def _name(entry: Body) -> str:
    name = str(entry.get("id") or entry.get("name") or entry.get("model") or "")
    name = name.encode(errors="replace").decode()
    return name if "id" in entry else name.removeprefix("models/")


def _trained_context_tokens(entry: Body) -> int | None:
    meta = entry.get("meta")  # llama-server's
    return positive_count(meta.get("n_ctx_train")) if isinstance(meta, dict) else None


def _is_loaded(entry: Body) -> bool:
    status = entry.get("status")  # llama-server as a router of several models
    return isinstance(status, dict) and status.get("value") == "loaded"


def _text(client: Client, value: object) -> str | None:
    return client.endpoint.redact(value)[:60] if isinstance(value, str) and value else None


def _choose_model(client: Client, listed: list[str], loaded: list[str]) -> str:
    for names in (set(listed), set(loaded)):
        if len(names) == 1:
            return names.pop()
    names_text = ", ".join(listed[:_LISTED_MODELS])
    if len(listed) > _LISTED_MODELS:
        names_text += ", ..."
    message = f"The server lists {len(listed)} models. Choose one with --model: {names_text}"
    raise InputError(client.endpoint.redact(message))


def _no_listing(client: Client, page: Page, path: str) -> Exception:
    path = path.partition("?")[0]
    if page.status not in (200, 404, 405, 501):
        message = status_failure(page.status, page.headers, page.body, path).message
        return EndpointError(client.endpoint.redact(message))
    if page.status == 200 and re.match(rb"\s*<", page.body):
        return EndpointError(client.endpoint.redact(not_a_stream(page.body).message))
    return InputError(
        f"The server lists no model at {path} (HTTP {page.status}). Check the URL's path, "
        "or name the model with --model."
    )
