"""Anthropic, as documented in December 2026.

The cache's minimums are from anthropics/skills (`claude-api/shared/prompt-caching.md`). The later
models', and which models always think, are from LiteLLM 1.108's table of models.
"""

import re

from ttft.apis import anthropic
from ttft.apis.request import Body
from ttft.servers.caching import CacheRules
from ttft.servers.remedy import Advice, Lever, Remedy, RequestField
from ttft.servers.server import Levers, LeverUse, Server

_DEEPEST_MARKER = 6
_USUAL_MIN_TOKENS = 1024
# By family and version. The minimum does not fall steadily from one generation to the next.
_MIN_TOKENS = {
    ("haiku", (3, 0)): 2048,
    ("haiku", (3, 5)): 2048,
    ("haiku", (4, 5)): 4096,
    ("opus", (4, 5)): 4096,
    ("opus", (4, 6)): 4096,
    ("opus", (4, 7)): 2048,
    ("sonnet", (5, 0)): 1024,
}
_MIN_TOKENS_FROM_5_ON = 512
# The first version of each family that refuses to have its thinking disabled.
_ALWAYS_THINKS_FROM = {"fable": (0, 0), "mythos": (0, 0), "opus": (5, 5), "sonnet": (5, 5)}
_FAMILY = re.compile(r"haiku|sonnet|opus|fable|mythos")
_VERSION = re.compile(r"-(\d)(?:[-.](\d))?(?!\d)")  # Not a date.


def _family_and_version(model: str) -> tuple[str, tuple[int, int]]:
    """Of names such as claude-3-5-haiku-20241022 and anthropic/claude-haiku-4.5."""
    name = model.lower().rpartition("claude")[2]
    family, version = _FAMILY.search(name), _VERSION.search(name)
    numbers = (int(version[1]), int(version[2] or 0)) if version else (0, 0)
    return family[0] if family else "", numbers


def _levers(use: LeverUse) -> Levers:
    return {
        Lever.THINKING_OFF: [_least_thinking(use.model)],
        Lever.PREFIX_CACHE: [
            Advice(
                'Put "cache_control": {"type": "ephemeral"} on the last block of the shared '
                f"prefix, which needs {_min_tokens(use.model):,} tokens or more."
            )
        ],
        Lever.STRUCTURED_OUTPUT: [
            Advice("Send the same schema each time: a new one is compiled on its first use.")
        ],
    }


def _least_thinking(model: str) -> Remedy:
    family, version = _family_and_version(model)
    if family in _ALWAYS_THINKS_FROM and version >= _ALWAYS_THINKS_FROM[family]:
        return RequestField("output_config", {"effort": "low"}, note="This model always thinks.")
    note = "" if family else 'If the model refuses that, send "output_config": {"effort": "low"}.'
    return RequestField("thinking", {"type": "disabled"}, note=note)


def _min_tokens(model: str) -> int:
    family, version = _family_and_version(model)
    usual = _MIN_TOKENS_FROM_5_ON if version >= (5, 0) else _USUAL_MIN_TOKENS
    return _MIN_TOKENS.get((family, version), usual)


def _cache_rules(model: str, body: Body) -> CacheRules:
    return CacheRules(
        min_tokens=_min_tokens(model),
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
    levers=_levers,
)
