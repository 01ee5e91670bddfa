"""LiteLLM's proxy, checked against 1.108 and docs.litellm.ai/docs/troubleshoot/latency_overhead."""

from ttft.servers.remedy import Advice, Flags, Lever, Remedy, Variable
from ttft.servers.server import Server

_NAME = "LiteLLM"
_LESS_OVERHEAD: list[Remedy] = [
    Variable(
        _NAME,
        "LITELLM_DETAILED_TIMING",
        "true",
        note="Its x-litellm-timing headers then say which step is slow. Look at what it does "
        "before the call: fetching credentials, guardrails and database lookups.",
    ),
    Flags(_NAME, drop=("--detailed_debug",), note="LITELLM_LOG=DEBUG is as slow on long prompts."),
    Advice("If it is short of CPU, raise --num_workers."),
]
_STREAM_THROUGH = Advice(
    "In LiteLLM's config, look for a guardrail with `mode: post_call`, which may hold the answer "
    "until it has been checked, and for `fake_stream` on this model. LiteLLM also fakes the "
    "stream of a model that it lists without `supports_native_streaming`."
)

LITELLM = Server(
    name=_NAME,
    is_gateway=True,
    health_page="/health/liveliness",  # Its /health calls every model.
    levers=lambda use: {
        Lever.LESS_OVERHEAD: _LESS_OVERHEAD,
        Lever.STREAM_THROUGH: [_STREAM_THROUGH],
    },
)
