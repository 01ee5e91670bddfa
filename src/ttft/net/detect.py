"""Finding out which server, API and model are behind a URL, without generating anything."""

import re
from dataclasses import dataclass
from datetime import UTC, datetime

from ttft.apis.api import Api
from ttft.apis.refusal import not_a_stream, status_failure
from ttft.apis.request import Body, Dialect
from ttft.errors import EndpointError, InputError
from ttft.net.client import Client, Page
from ttft.net.dial import FailureError
from ttft.record.record import FailureKind
from ttft.record.run import ServerFacts, ServerKind

_OWNERS = {
    "llamacpp": ServerKind.LLAMA_SERVER,
    "vllm": ServerKind.VLLM,
    "sglang": ServerKind.SGLANG,
    "ttft": ServerKind.TTFT,
}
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
    facts = ServerFacts()
    if endpoint.provider:
        facts.kind = endpoint.provider.kind
        api = api or (Api.OPENAI_CHAT if "/openai" in address.base_path else endpoint.provider.api)

    path = _listing_path(client, api)
    try:
        page = await client.get(path, api)
    except FailureError as error:
        reached = error.failure.kind in (FailureKind.CUT, FailureKind.FIRST_TOKEN_TIMEOUT)
        if model is None and error.failure.kind is FailureKind.FIRST_TOKEN_TIMEOUT:
            raise EndpointError(f"{address.public_url} connects but does not answer.") from None
        if model is None or not (reached or api):
            raise EndpointError(endpoint.redact(error.failure.message)) from None
        page = _NO_PAGE  # Requests will meet the same fault, and record it.
    facts.server_header = _text(client, page.headers.get("server"))
    models = _entries(page)

    if not endpoint.provider and page is not _NO_PAGE:
        owners = [_OWNERS.get(str(entry.get("owned_by"))) for entry in models]
        facts.kind = next(filter(None, owners), ServerKind.UNKNOWN)
        if facts.kind is ServerKind.UNKNOWN:
            version = (await _try_get(client, address.root_path("/api/version"))).json_object()
            if list(version) == ["version"]:
                facts.kind, facts.version = ServerKind.OLLAMA, _text(client, version["version"])
                api = api or (Api.OPENAI_CHAT if address.is_versioned else Api.OLLAMA)
        if not api and not models:
            api, models = await _other_listings(client)
        elif not api and models[0].get("type") == "model" and "display_name" in models[0]:
            api = Api.ANTHROPIC

    loaded = [_name(entry) for entry in models if _is_loaded(entry)]
    if facts.kind is ServerKind.OLLAMA:
        loaded = [_name(entry) for entry in await _ollama_loaded(client)]
    if model is None:
        if not models and not loaded:
            raise _no_listing(client, page, path)
        model = _choose_model(client, [_name(entry) for entry in models], loaded)
    if facts.kind is ServerKind.OLLAMA:
        facts.was_loaded = any(_same_ollama_model(name, model) for name in loaded)
    entry = next((entry for entry in models if _name(entry) == model), {})
    names = (
        "max_model_len",
        "context_length",
        "context_window",
        "inputTokenLimit",
        "max_input_tokens",
    )
    facts.context_tokens = next(filter(None, (_positive(entry.get(name)) for name in names)), None)
    return Detected(Dialect(api or Api.OPENAI_CHAT, model, facts.kind), facts, api is None)


async def read_settings(client: Client, detected: Detected) -> None:
    """Add what a server tells of its settings. Some tell only once the model is loaded."""
    facts, root_path = detected.facts, client.endpoint.address.root_path
    if facts.kind is ServerKind.LLAMA_SERVER:
        props = (await _try_get(client, root_path("/props"))).json_object()
        settings = props.get("default_generation_settings")
        if isinstance(settings, dict):
            facts.context_tokens = _positive(settings.get("n_ctx"))
        facts.slots = _positive(props.get("total_slots"))
        facts.version = _text(client, str(props.get("build_info") or "").partition("-")[0])
    elif facts.kind is ServerKind.VLLM:
        version = (await _try_get(client, root_path("/version"))).json_object().get("version")
        facts.version = _text(client, version)
    elif facts.kind is ServerKind.OLLAMA:
        for entry in await _ollama_loaded(client):
            if _same_ollama_model(_name(entry), detected.dialect.model):
                _read_ollama_entry(entry, facts)


def _read_ollama_entry(entry: Body, facts: ServerFacts) -> None:
    facts.context_tokens = _positive(entry.get("context_length"))
    if size := _positive(entry.get("size")):
        facts.gpu_share = min((_positive(entry.get("size_vram")) or 0) / size, 1.0)
    try:
        left = datetime.fromisoformat(entry["expires_at"]) - datetime.now(UTC)
    except (KeyError, TypeError, ValueError):
        return
    if left.days < 365:  # Ollama writes "never" as centuries.
        facts.unloads_after_s = max(round(left.total_seconds()), 0)


def _listing_path(client: Client, api: Api | None) -> str:
    address = client.endpoint.address
    if api is Api.OLLAMA:
        return address.root_path("/api/tags")
    return address.versioned_path("/models", "/v1beta" if api is Api.GEMINI else "/v1")


async def _other_listings(client: Client) -> tuple[Api | None, list[Body]]:
    for api in (Api.OLLAMA, Api.GEMINI):
        if models := _entries(await _try_get(client, _listing_path(client, api), api)):
            return api, models
    return None, []


async def _try_get(client: Client, path: str, api: Api | None = None) -> Page:
    try:
        return await client.get(path, api)
    except FailureError:
        return _NO_PAGE


async def _ollama_loaded(client: Client) -> list[Body]:
    return _entries(await _try_get(client, client.endpoint.address.root_path("/api/ps")))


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


def _is_loaded(entry: Body) -> bool:
    status = entry.get("status")  # llama-server as a router of several models
    return isinstance(status, dict) and status.get("value") == "loaded"


def _same_ollama_model(first: str, second: str) -> bool:
    return first.lower().removesuffix(":latest") == second.lower().removesuffix(":latest")


def _positive(value: object) -> int | None:
    return value if isinstance(value, int) and 0 < value < 1 << 60 else None


def _text(client: Client, value: object) -> str | None:
    return client.endpoint.redact(value)[:60] if isinstance(value, str) and value else None


def _choose_model(client: Client, listed: list[str], loaded: list[str]) -> str:
    for names in (set(listed), set(loaded)):
        if len(names) == 1:
            return names.pop()
    names_text = ", ".join(listed[:_LISTED_MODELS]) + (", ..." * (len(listed) > _LISTED_MODELS))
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
