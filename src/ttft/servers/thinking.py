"""How to stop an open model from thinking. Its chat template decides, whichever server runs it."""

import re

from ttft.servers.remedy import Advice, Remedy, RequestField

# From the models' cards and templates, and vLLM's docs/features/reasoning_outputs.md.
_TAKES_AN_EFFORT = re.compile(r"gpt-oss", re.IGNORECASE)
_ALWAYS_THINKS = re.compile(r"deepseek-r1|qwq|[-:]thinking|minimax-m2", re.IGNORECASE)
_SWITCH_IS_THINKING = re.compile(r"deepseek-v[34]|kimi-k2|granite", re.IGNORECASE)
_SWITCH_IS_ENABLE_THINKING = re.compile(r"qwen-?3|glm-?[45]|gemma-?4|smollm3", re.IGNORECASE)

LOW_EFFORT = RequestField("reasoning_effort", "low", note="This model can't stop thinking.")


def less_thinking(model: str, switch: Remedy, low_effort: Remedy = LOW_EFFORT) -> list[Remedy]:
    """The server's switch, unless the model would ignore it."""
    if _TAKES_AN_EFFORT.search(model):
        return [low_effort]
    if _ALWAYS_THINKS.search(model):
        return [Advice("This model can't stop thinking: use an instruct model where speed counts.")]
    return [switch]


def template_switch(model: str) -> RequestField:
    if _SWITCH_IS_THINKING.search(model):
        return RequestField("chat_template_kwargs", {"thinking": False})
    is_known = _SWITCH_IS_ENABLE_THINKING.search(model)
    note = "" if is_known else 'Some models\' templates call that switch "thinking".'
    return RequestField("chat_template_kwargs", {"enable_thinking": False}, note=note)
