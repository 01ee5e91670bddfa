"""Each provider's rules for caching a prompt's prefix, as documented in December 2026."""

import re
from typing import NamedTuple

from ttft.apis.api import Caching
from ttft.apis.request import Body, takes_cache_breakpoints


class Rules(NamedTuple):
    min_tokens: int = 0
    step_tokens: int = 1
    retention_s: float | None = None
    longer_retention: str | None = None  # How to ask for more.
    marker: str | None = None  # The field that marks a breakpoint, if only those are cached.
    marks_the_end: bool = False


LOOK_BACK_BLOCKS = 20


def rules_for(provider: Caching | None, model: str, body: Body) -> Rules:
    """Where a minimum varies by model in ways that aren't published here, it is the commonest."""
    match provider:
        case Caching.OPENAI if takes_cache_breakpoints(model):
            return Rules(1024, 1, 1800, None, "prompt_cache_breakpoint", marks_the_end=True)
        case Caching.OPENAI:
            retention_s = 86_400 if body.get("prompt_cache_retention") == "24h" else 300
            return Rules(1024, 128, retention_s, 'Send "prompt_cache_retention": "24h".')
        case Caching.ANTHROPIC:
            retention_s = 3600 if _asks_for_an_hour(body) else 300
            return Rules(1024, 1, retention_s, 'Add "ttl": "1h" to cache_control.', "cache_control")
        case Caching.GEMINI:
            return Rules(4096 if re.search(r"gemini-[3-9]", model) else 2048)
        case Caching.VLLM:
            return Rules(step_tokens=64)
        case Caching.OLLAMA if "keep_alive" not in body:
            return Rules(0, 1, 300, "Start Ollama with OLLAMA_KEEP_ALIVE=-1.")
    return Rules()


def _asks_for_an_hour(value: object, depth: int = 0) -> bool:
    if isinstance(value, dict):
        if value.get("ttl") == "1h":
            return True
        value = [item for name, item in value.items() if name != "input_schema"]
    items = value if isinstance(value, list) and depth < 6 else []
    return any(_asks_for_an_hour(item, depth + 1) for item in items if not isinstance(item, str))
