"""Google's Gemini, as documented in December 2026."""

import re

from ttft.apis import gemini
from ttft.apis.request import Body
from ttft.servers.caching import CacheRules
from ttft.servers.remedy import Advice, Lever, Remedy, RequestField
from ttft.servers.server import Levers, LeverUse, Server

_EXPLICIT_CACHE = Advice("Put the shared prefix in an explicit cache (cachedContent).")
_LEAST_PRO_BUDGET_TOKENS = 128


def _levers(use: LeverUse) -> Levers:
    return {
        Lever.THINKING_OFF: [_least_thinking(use.model)],
        Lever.PREFIX_CACHE: [_EXPLICIT_CACHE],
        Lever.CACHE_AFFINITY: [_EXPLICIT_CACHE],
        Lever.CACHE_CAPACITY: [_EXPLICIT_CACHE],
    }


def _least_thinking(model: str) -> Remedy:
    """From the guide to thinking: 2.5 takes a budget, which Pro keeps above 0; 3 takes a level."""
    config: dict[str, object] = {"thinkingBudget": 0}
    note = ""
    if re.search(r"gemini-[3-9]", model):
        config = {"thinkingLevel": "low"}
        note = 'Some Flash models also take "minimal".'
    elif "gemini-2.5-pro" in model:
        config = {"thinkingBudget": _LEAST_PRO_BUDGET_TOKENS}
    elif "gemini-2.5" not in model:
        note = "If the model takes no budget, send the lowest thinkingLevel."
    return RequestField("generationConfig", {"thinkingConfig": config}, note=note)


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
    levers=_levers,
)
