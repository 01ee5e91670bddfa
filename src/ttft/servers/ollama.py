"""Ollama, checked against 0.24."""

from datetime import datetime, timedelta

from ttft.apis import ollama
from ttft.apis.request import Body
from ttft.record.run import ServerFacts
from ttft.schedule.policy import Policy
from ttft.servers.caching import CacheRules
from ttft.servers.remedy import Advice, Lever, RequestField, Variable
from ttft.servers.runtime import Runtime, Setup, desktop_variations
from ttft.servers.server import Levers, Server, positive_count

_NAME = "Ollama"
# It reloads a model when one of these changes.
_RUNNER_OPTIONS = ("num_ctx", "num_batch", "num_gpu", "main_gpu", "num_thread", "use_mmap")
_NEVER = timedelta(days=365)  # It writes "never" as centuries.
_KEEP_ALIVE = Variable(_NAME, "OLLAMA_KEEP_ALIVE", "-1")


def _levers(amount: str) -> Levers:
    return {
        Lever.KEEP_LOADED: [
            _KEEP_ALIVE,
            Advice("Load the model at start-up with an empty request."),
        ],
        Lever.THINKING_OFF: [
            RequestField("think", False, note='On /v1, send "reasoning_effort": "none".')
        ],
        Lever.SLOTS: [Variable(_NAME, "OLLAMA_NUM_PARALLEL", amount)],
        Lever.SHORT_PROMPTS_FIRST: [
            Advice(
                "Ollama has no setting for this. Send long prompts to a replica of their own, "
                "or run the same GGUF with ttft serve, which lets short ones overtake."
            )
        ],
        Lever.FASTER_PREFILL: [
            Advice("Run on a GPU (`ollama ps` should say 100% GPU), or use a smaller model.")
        ],
        Lever.FIT_ON_GPU: [
            Advice(
                "Make the model fit the GPU: a smaller quantisation, a lower "
                "OLLAMA_CONTEXT_LENGTH, or OLLAMA_KV_CACHE_TYPE=q8_0."
            )
        ],
        Lever.CONTEXT: [
            Variable(
                _NAME,
                "OLLAMA_CONTEXT_LENGTH",
                amount,
                note="If the Modelfile sets num_ctx, raise it there.",
            )
        ],
        Lever.PREFIX_CACHE: [
            Advice(
                "Ollama's cache is always on, so this model can't use it, or other requests evict "
                "it: raise OLLAMA_NUM_PARALLEL, or try a model without a sliding window."
            )
        ],
    }


def _cache_rules(model: str, body: Body) -> CacheRules:
    """The cache goes when the model is unloaded."""
    if "keep_alive" in body:
        return CacheRules()
    return CacheRules(retention_s=300, longer_retention=_KEEP_ALIVE.instruction())


def _keep_loaded_body(model: str, options: Body) -> Body:
    runner_options = {name: options[name] for name in _RUNNER_OPTIONS if name in options}
    return {"model": model, "messages": [], "keep_alive": "5m", "options": runner_options}


def _is_same_model(first: str, second: str) -> bool:
    return first.lower().removesuffix(":latest") == second.lower().removesuffix(":latest")


def _read_loaded(page: Body, model: str, now: datetime, facts: ServerFacts) -> None:
    entries = page.get("models")
    for entry in entries if isinstance(entries, list) else ():
        name = entry.get("name") or entry.get("model") if isinstance(entry, dict) else None
        if name and _is_same_model(str(name), model):
            _read_entry(entry, now, facts)


def _read_entry(entry: Body, now: datetime, facts: ServerFacts) -> None:
    facts.context_tokens = positive_count(entry.get("context_length"))
    if size := positive_count(entry.get("size")):
        facts.gpu_share = min((positive_count(entry.get("size_vram")) or 0) / size, 1.0)
    try:
        left = datetime.fromisoformat(entry["expires_at"]) - now
    except (KeyError, TypeError, ValueError):
        return
    if left < _NEVER:
        facts.unloads_after_s = max(round(left.total_seconds()), 0)


OLLAMA = Server(
    name=_NAME,
    provider_name="ollama",
    port=11434,
    version_page="/api/version",
    own_api=ollama.OLLAMA,
    keep_loaded_body=_keep_loaded_body,
    loaded_models_page="/api/ps",
    is_same_model=_is_same_model,
    settings_page="/api/ps",
    read_settings=_read_loaded,
    cache_rules=_cache_rules,
    shares_in_flight=False,
    truncates_silently=True,
    levers=_levers,
    runtime=Runtime(
        name="ollama",
        kernels="llama.cpp",
        defaults=lambda device: Setup(
            policy=Policy.DECODE_FIRST,
            slots=1,
            batch_tokens=512,
            max_queue=512,
            shares_running=False,
        ),
        variations=desktop_variations,
        flags=lambda setup: f"OLLAMA_NUM_PARALLEL={setup.slots}, num_batch {setup.batch_tokens}",
        commands=lambda setup: [
            f"OLLAMA_NUM_PARALLEL={setup.slots} ollama serve",
            f"# In the Modelfile: PARAMETER num_batch {setup.batch_tokens}",
        ],
    ),
)
