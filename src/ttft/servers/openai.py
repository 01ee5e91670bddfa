"""OpenAI, as documented in December 2026.

Retention is from `prompt_cache_retention` in the SDK (3.76) and the guide to prompt caching. The
efforts that each model takes are from LiteLLM 1.108's table of models.
"""

import re
from dataclasses import replace

from ttft.apis.api import Dialect
from ttft.apis.request import Body
from ttft.servers.caching import CacheRules
from ttft.servers.remedy import Advice, Lever, Remedy, RequestField
from ttft.servers.server import Levers, LeverUse, Server

_DAY_S = 86_400
_IN_MEMORY_S = 300


def _version(model: str) -> tuple[int, int]:
    """Of a GPT model. Any other's is 0.0."""
    version = re.match(r"(?:openai/)?gpt-(\d)(?:\.(\d+))?(?!\d)", model.lower())
    return (int(version[1]), int(version[2] or 0)) if version else (0, 0)


def _levers(use: LeverUse) -> Levers:
    return {
        Lever.THINKING_OFF: [_least_thinking(use.model)],
        Lever.CACHE_AFFINITY: [
            Advice(
                'Send the same "prompt_cache_key" with requests that share a prefix, at under 15 '
                "requests a minute a key."
            )
        ],
        Lever.STRUCTURED_OUTPUT: [
            Advice("Send the same schema each time: a new one is compiled on its first use.")
        ],
    }


def _least_thinking(model: str) -> Remedy:
    version = _version(model)
    is_special = re.search(r"-(pro|codex|chat)", model)
    if re.match(r"(openai/)?o\d", model) and not is_special:
        effort = "low"
    elif (5, 0) <= version < (6, 0) and not is_special:
        effort = "minimal" if version == (5, 0) else "none"
    else:
        return Advice(
            'Send the lowest "reasoning_effort" that the model takes (on Responses, '
            '"reasoning": {"effort": ...}).'
        )
    note = f'On Responses, send "reasoning": {{"effort": "{effort}"}}.'
    return RequestField("reasoning_effort", effort, note=note)


def takes_cache_breakpoints(model: str) -> bool:
    """From gpt-5.6 on, it caches at breakpoints rather than at any prefix."""
    return _version(model) >= (5, 6)


def _quirks(dialect: Dialect) -> Dialect:
    return replace(
        dialect,
        takes_max_tokens=False,
        takes_cache_key=True,
        takes_cache_breakpoints=takes_cache_breakpoints(dialect.model),
    )


def _cache_rules(model: str, body: Body) -> CacheRules:
    if takes_cache_breakpoints(model):
        # It promises 30 minutes, and may keep a prefix for a day.
        return CacheRules(
            min_tokens=1024, retention_s=1800, marker="prompt_cache_breakpoint", marks_the_end=True
        )
    rules = CacheRules(min_tokens=1024, step_tokens=128, retention_s=_DAY_S)
    asked = body.get("prompt_cache_retention")
    if asked == "24h" or _version(model) >= (5, 5):  # These have no other retention.
        return rules
    if not _can_retain_for_a_day(model):
        advice = "This model has no longer retention. gpt-5.1 and later keep a prefix for a day."
        return rules._replace(retention_s=_IN_MEMORY_S, longer_retention=advice)
    if asked is None:  # A day, unless the organisation has zero data retention.
        return rules
    advice = 'Send "prompt_cache_retention": "24h".'
    return rules._replace(retention_s=_IN_MEMORY_S, longer_retention=advice)


def _can_retain_for_a_day(model: str) -> bool:
    if _version(model) in ((4, 1), (5, 0)):
        return not re.search(r"-(mini|nano)", model)
    return _version(model) > (5, 0)


OPENAI = Server(
    name="OpenAI",
    provider_name="openai",
    is_hosted=True,
    hosts=("api.openai.com", ".api.openai.com"),
    model_pattern=r"(openai/)?(gpt-(?!oss)\d|chatgpt|o\d\b)",
    key_variables=("OPENAI_API_KEY",),
    quirks=_quirks,
    cache_rules=_cache_rules,
    levers=_levers,
)
