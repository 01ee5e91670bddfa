"""Google's Gemini, as documented in December 2026."""

import re

from ttft.apis import gemini
from ttft.apis.request import Body
from ttft.servers.caching import CacheRules
from ttft.servers.remedy import Advice, Lever, RequestField
from ttft.servers.server import Levers, Server

_EXPLICIT_CACHE = Advice("Put the shared prefix in an explicit cache (cachedContent).")
_LEVERS: Levers = {
    Lever.THINKING_OFF: [
        RequestField(
            "generationConfig",
            {"thinkingConfig": {"thinkingBudget": 0}},
            note="If the model takes no budget, send the lowest thinkingLevel.",
        )
    ],
    Lever.PREFIX_CACHE: [_EXPLICIT_CACHE],
    Lever.CACHE_AFFINITY: [_EXPLICIT_CACHE],
}


def _cache_rules(model: str, body: Body) -> CacheRules:
    return CacheRules(min_tokens=4096 if re.search(r"gemini-[3-9]", model) else 2048)


GEMINI = Server(
    name="Gemini",
    provider_name="gemini",
    is_hosted=True,
    hosts=("generativelanguage.googleapis.com",),
    model_pattern=r"(google/|models/)?gemini",
    own_api=gemini.GEMINI,
    key_variables=("GEMINI_API_KEY", "GOOGLE_API_KEY"),
    cache_rules=_cache_rules,
    levers=lambda amount: _LEVERS,
)
