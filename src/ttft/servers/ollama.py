"""Ollama, checked against 0.24: `server/sched.go`, `server/routes.go` and `envconfig/`."""

import re
from datetime import datetime, timedelta

from ttft.apis import ollama
from ttft.apis.request import Body
from ttft.record.run import ServerFacts
from ttft.schedule.policy import Policy
from ttft.servers.caching import CacheRules
from ttft.servers.remedy import Advice, Lever, Remedy, RequestField, Variable
from ttft.servers.runtime import Runtime, Setup, desktop_variations
from ttft.servers.server import Levers, LeverUse, Server, positive_count
from ttft.servers.thinking import less_thinking

_NAME = "Ollama"
# It reloads a model when one of these changes.
_RUNNER_OPTIONS = ("num_ctx", "num_batch", "num_gpu", "main_gpu", "num_thread", "use_mmap")
_NEVER = timedelta(days=365)  # It writes "never" as centuries.
_KEEP_ALIVE = Variable(_NAME, "OLLAMA_KEEP_ALIVE", "-1")
# `load` in server/sched.go gives these one slot, from 0.24 to 0.40 at least.
_ONE_SLOT_ARCHITECTURES = re.compile(r"mllama|qwen3vl|qwen35|qwen3next|lfm2|nemotron_h")
# The library's names for such models, for when the server has not named the architecture.
_ONE_SLOT_MODELS = re.compile(
    r"llama3\.2-vision|qwen3-vl|qwen3\.[5-9]|qwen3-(coder-)?next|lfm2|nemotron-3", re.IGNORECASE
)
_DEFAULT_MODELS = 3  # That it keeps loaded, for each GPU.


SLOT_FOR_EACH_PROMPT = Variable(
    _NAME,
    "OLLAMA_MULTIUSER_CACHE",
    "1",
    note="Without it, prompts that take turns overwrite one slot. Try it first: with some models "
    "it crashes Ollama 0.24.",
)


def _levers(use: LeverUse) -> Levers:
    return {
        Lever.KEEP_LOADED: _keep_loaded(use.facts),
        Lever.THINKING_OFF: less_thinking(
            use.model,
            switch=RequestField("think", False, note='On /v1, send "reasoning_effort": "none".'),
            low_effort=RequestField(
                "think",
                "low",
                note='On /v1, send "reasoning_effort": "low". This model can\'t stop thinking.',
            ),
        ),
        Lever.SLOTS: [_more_slots(use, use.amount)],
        Lever.SHORT_PROMPTS_FIRST: [
            Advice(
                "Ollama has no setting for this. Send long prompts to a replica of their own, "
                "or run the same GGUF with ttft serve, which lets short ones overtake."
            )
        ],
        Lever.LESS_OVERHEAD: [
            Advice(
                "Update Ollama: some versions read the model's metadata again for every request, "
                "and count that in load_duration. Otherwise see that it has a core to spare."
            )
        ],
        Lever.FASTER_PREFILL: [_faster_prefill(use.facts)],
        Lever.FIT_ON_GPU: [
            Advice(
                "Make the model fit the GPU: a smaller quantisation, a lower "
                "OLLAMA_CONTEXT_LENGTH, or OLLAMA_KV_CACHE_TYPE=q8_0."
            )
        ],
        Lever.CONTEXT: [_more_context(use)],
        Lever.PREFIX_CACHE: [
            Advice("Ollama's cache is always on, so this model can't use it. Choose another.")
        ],
        Lever.CACHE_CAPACITY: _more_prompts_kept(use),
        Lever.CHECKPOINTS: [
            Advice(
                "Ollama has no setting for context checkpoints. Run the model with llama-server, "
                "which has, or choose one that is not hybrid, recurrent or sliding-window."
            )
        ],
        Lever.SEVERAL_MODELS: [
            Variable(
                _NAME,
                "OLLAMA_MAX_LOADED_MODELS",
                use.at_least(_DEFAULT_MODELS),
                note="If it already allows that many, as it does by default, they do not fit in "
                "memory together: make one smaller, or give it an Ollama of its own.",
            )
        ],
        Lever.STRUCTURED_OUTPUT: [
            Advice(
                'Ollama builds a grammar from "format" for each request. Simplify the schema, or '
                'send "format": "json" and check the answer yourself.'
            )
        ],
    }


def _keep_loaded(facts: ServerFacts) -> list[Remedy]:
    preload = Advice("Load the model at start-up with an empty request.")
    return [preload] if facts.stays_loaded else [_KEEP_ALIVE, preload]


def _more_prompts_kept(use: LeverUse) -> list[Remedy]:
    slots = _more_slots(use, use.at_least(2))
    return [slots, SLOT_FOR_EACH_PROMPT] if isinstance(slots, Variable) else [slots]


def _more_slots(use: LeverUse, slots: str) -> Remedy:
    architecture = use.facts.architecture
    if architecture:
        has_one_slot = _ONE_SLOT_ARCHITECTURES.match(architecture)
    else:
        has_one_slot = _ONE_SLOT_MODELS.search(use.model)
    if has_one_slot:
        return Advice(
            f"Ollama gives {architecture or has_one_slot[0]} models one slot, whatever it is told. "
            f"Run the model with llama-server -np {slots} -kvu, or send the other requests to a "
            "second Ollama."
        )
    is_known = architecture or use.model
    note = "" if is_known else "It ignores that for some models, such as qwen3.5 and lfm2."
    return Variable(_NAME, "OLLAMA_NUM_PARALLEL", slots, note=note)


def _faster_prefill(facts: ServerFacts) -> Remedy:
    if facts.gpu_share == 0:
        return Advice("Use a smaller model, or faster hardware: it runs on the CPU.")
    if facts.gpu_share == 1:
        return Advice("Use a smaller model, or faster hardware: it is all on the GPU already.")
    return Advice("Use a smaller model. If the machine has a GPU, `ollama ps` should say 100% GPU.")


def _more_context(use: LeverUse) -> Remedy:
    note = "If the Modelfile or the request sets num_ctx, raise it there."
    if use.facts.model_context_tokens is None:
        note += " Ollama gives no more than the context length that `ollama show` prints."
    return Variable(_NAME, "OLLAMA_CONTEXT_LENGTH", use.amount, note=note)


def _cache_rules(model: str, body: Body) -> CacheRules:
    """The cache goes when the model is unloaded."""
    if "keep_alive" in body:
        return CacheRules()
    return CacheRules(retention_s=300, longer_retention=_KEEP_ALIVE.instruction())


def _keep_loaded_body(model: str, options: Body) -> Body:
    runner_options = {name: options[name] for name in _RUNNER_OPTIONS if name in options}
    return {"model": model, "messages": [], "options": runner_options}


def _is_same_model(first: str, second: str) -> bool:
    return first.lower().removesuffix(":latest") == second.lower().removesuffix(":latest")


def _read_loaded(page: Body, model: str, now: datetime, facts: ServerFacts) -> None:
    entries = page.get("models")
    for entry in entries if isinstance(entries, list) else ():
        name = entry.get("name") or entry.get("model") if isinstance(entry, dict) else None
        if name and _is_same_model(str(name), model):
            _read_entry(entry, now, facts)


def _read_model(page: Body, facts: ServerFacts) -> None:
    info = page.get("model_info")
    if isinstance(info, dict):
        limit = info.get(f"{info.get('general.architecture')}.context_length")
        facts.model_context_tokens = positive_count(limit)


def _read_entry(entry: Body, now: datetime, facts: ServerFacts) -> None:
    facts.context_tokens = positive_count(entry.get("context_length"))
    details = entry.get("details")
    family = details.get("family") if isinstance(details, dict) else None
    if isinstance(family, str) and re.fullmatch(r"[\w.-]{1,40}", family):
        facts.architecture = family
    if size := positive_count(entry.get("size")):
        facts.gpu_share = min((positive_count(entry.get("size_vram")) or 0) / size, 1.0)
    try:
        left = datetime.fromisoformat(entry["expires_at"]) - now
    except (KeyError, TypeError, ValueError):
        return
    facts.stays_loaded = left >= _NEVER
    if not facts.stays_loaded:
        facts.unloads_after_s = max(round(left.total_seconds()), 0)


OLLAMA = Server(
    name=_NAME,
    provider_name="ollama",
    port=11434,
    version_page="/api/version",
    own_api=ollama.OLLAMA,
    keep_loaded_body=_keep_loaded_body,
    stay_loaded_fields={"keep_alive": "5m"},
    loaded_models_page="/api/ps",
    is_same_model=_is_same_model,
    settings_page="/api/ps",
    read_settings=_read_loaded,
    model_page="/api/show",
    read_model=_read_model,
    cache_rules=_cache_rules,
    shares_in_flight=False,
    caches_by_slot=True,
    reload_options=_RUNNER_OPTIONS,
    truncates_silently=True,
    sends_away=lambda model: model.endswith((":cloud", "-cloud")),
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
