"""Anthropic, as documented in December 2026."""

from ttft.apis import anthropic
from ttft.apis.request import Body
from ttft.servers.caching import CacheRules
from ttft.servers.remedy import Advice, Lever, RequestField
from ttft.servers.server import Levers, Server

_DEEPEST_MARKER = 6
_LEVERS: Levers = {
    Lever.THINKING_OFF: [RequestField("thinking", {"type": "disabled"})],
    Lever.PREFIX_CACHE: [
        Advice(
            'Choose a model that caches, and put "cache_control": {"type": "ephemeral"} on the '
            "last block of the shared prefix."
        )
    ],
}


def _cache_rules(model: str, body: Body) -> CacheRules:
    return CacheRules(
        min_tokens=1024,  # It varies by model, and this is the commonest.
        retention_s=3600 if _asks_for_an_hour(body) else 300,
        longer_retention='Add "ttl": "1h" to cache_control.',
        marker="cache_control",
    )


def _asks_for_an_hour(value: object, depth: int = 0) -> bool:
    if isinstance(value, dict):
        if value.get("ttl") == "1h":
            return True
        value = [item for name, item in value.items() if name != "input_schema"]
    items = value if isinstance(value, list) and depth < _DEEPEST_MARKER else []
    return any(_asks_for_an_hour(item, depth + 1) for item in items if not isinstance(item, str))


ANTHROPIC = Server(
    name="Anthropic",
    provider_name="anthropic",
    is_hosted=True,
    hosts=("api.anthropic.com",),
    model_pattern=r"(anthropic[/.])?claude",
    own_api=anthropic.ANTHROPIC,
    key_variables=("ANTHROPIC_API_KEY",),
    cache_rules=_cache_rules,
    levers=lambda amount: _LEVERS,
)
