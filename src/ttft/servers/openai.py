"""OpenAI, as documented in December 2026."""

import re
from dataclasses import replace

from ttft.apis.api import Dialect
from ttft.apis.request import Body
from ttft.servers.caching import CacheRules
from ttft.servers.remedy import Advice, Lever
from ttft.servers.server import Levers, Server

_LEVERS: Levers = {
    Lever.THINKING_OFF: [
        Advice(
            'Send the lowest "reasoning_effort" that the model takes (on Responses, '
            '"reasoning": {"effort": ...}).'
        )
    ],
    Lever.CACHE_AFFINITY: [
        Advice(
            'Send the same "prompt_cache_key" with requests that share a prefix, at under 15 '
            "requests a minute a key."
        )
    ],
}


def takes_cache_breakpoints(model: str) -> bool:
    """From gpt-5.6 on, it caches at breakpoints rather than at any prefix."""
    version = re.match(r"gpt-(\d+)(?:\.(\d+))?", model)
    return version is not None and (int(version[1]), int(version[2] or 0)) >= (5, 6)


def _quirks(dialect: Dialect) -> Dialect:
    return replace(
        dialect,
        takes_max_tokens=False,
        takes_cache_key=True,
        takes_cache_breakpoints=takes_cache_breakpoints(dialect.model),
    )


def _cache_rules(model: str, body: Body) -> CacheRules:
    if takes_cache_breakpoints(model):
        return CacheRules(
            min_tokens=1024, retention_s=1800, marker="prompt_cache_breakpoint", marks_the_end=True
        )
    return CacheRules(
        min_tokens=1024,
        step_tokens=128,
        retention_s=86_400 if body.get("prompt_cache_retention") == "24h" else 300,
        longer_retention='Send "prompt_cache_retention": "24h".',
    )


OPENAI = Server(
    name="OpenAI",
    provider_name="openai",
    is_hosted=True,
    hosts=("api.openai.com", ".api.openai.com"),
    model_pattern=r"(openai/)?(gpt-(?!oss)\d|chatgpt|o\d\b)",
    key_variables=("OPENAI_API_KEY",),
    quirks=_quirks,
    cache_rules=_cache_rules,
    levers=lambda amount: _LEVERS,
)
