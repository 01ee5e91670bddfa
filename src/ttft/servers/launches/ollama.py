"""Starting Ollama, checked against 0.24: `ollama serve --help` and `envconfig/`."""

import math
import re
from collections.abc import Iterator

from ttft.servers.command import ServerCommand
from ttft.servers.launch import Demand, Knob, ServerLaunch
from ttft.servers.ollama import OLLAMA, SLOT_FOR_EACH_PROMPT
from ttft.servers.remedy import RequestField, Variable

_KEEP_ALIVE_S = 300
_LEAST_CONTEXT_TOKENS = 4096  # Its default grows from this with the GPU's memory.
_BATCH_TOKENS = 512
_UNITS_S = {"": 1, "ms": 0.001, "s": 1, "m": 60, "h": 3600}
_ON = ("1", "t", "true")
_MORE_MEMORY = "It takes more memory."


def _variable(name: str, value: object, note: str = "") -> Variable:
    return Variable(OLLAMA.name, f"OLLAMA_{name}", str(value), note=note)


def _kept_s(setting: object) -> float:
    """A negative time means for ever."""
    text = str(setting).strip("\"' ")
    if not (parts := re.findall(r"(\d*\.?\d+)(ms|s|m|h|)", text)):
        return _KEEP_ALIVE_S
    return math.inf if text.startswith("-") else sum(float(n) * _UNITS_S[u] for n, u in parts)


def _knobs(command: ServerCommand, demand: Demand) -> Iterator[Knob]:
    def setting(name: str) -> str:
        return command.variables.get(f"OLLAMA_{name}", "").lower()

    def count(name: str) -> int:
        return int(setting(name)) if setting(name).isdecimal() else 0

    if (kept_s := _kept_s(setting("KEEP_ALIVE"))) <= demand.longest_pause_s:
        stay = _variable("KEEP_ALIVE", -1, "The model then holds its memory for good.")
        why = "it unloads the model between requests"
        yield Knob(stay, why, is_about_cache=True, needs_pause_s=kept_s)
    if 0 < count("MAX_LOADED_MODELS") < demand.models:
        both = _variable("MAX_LOADED_MODELS", demand.models, _MORE_MEMORY)
        yield Knob(both, "models take turns in memory")
    takes_turns = demand.conversations > 1 and setting("MULTIUSER_CACHE") not in _ON
    # Requests that overlap gain from slots alone, which a crash of the other must not hide.
    spreading = (SLOT_FOR_EACH_PROMPT,) if takes_turns and demand.concurrency == 1 else ()
    if (slots := count("NUM_PARALLEL") or 1) < (wanted := demand.prompts_to_hold):
        why = f"{wanted} prompts share {slots} slot{'s' if slots > 1 else ''}"
        more = _variable("NUM_PARALLEL", wanted, _MORE_MEMORY)
        yield Knob(more, why, is_about_cache=True, along_with=spreading)
    elif takes_turns:
        yield Knob(SLOT_FOR_EACH_PROMPT, "conversations take turns", is_about_cache=True)
    if (count("CONTEXT_LENGTH") or _LEAST_CONTEXT_TOKENS) < demand.longest_tokens:
        tokens = 1 << demand.longest_tokens.bit_length()
        why = "a prompt that is cut to fit loses its cache"
        yield Knob(_variable("CONTEXT_LENGTH", tokens, _MORE_MEMORY), why, is_about_cache=True)
    if setting("KV_CACHE_TYPE") not in ("", "f16"):
        plain = _variable("KV_CACHE_TYPE", "f16", _MORE_MEMORY)
        yield Knob(plain, "a quantised KV cache can slow attention")
    if setting("FLASH_ATTENTION") not in _ON:
        yield Knob(_variable("FLASH_ATTENTION", 1), "flash attention may be off")
    elif not demand.has_gpu:
        why = "some CPUs are quicker without flash attention"
        yield Knob(_variable("FLASH_ATTENTION", 0), why, is_hunch=True)


def request_knobs(demand: Demand) -> Iterator[Knob]:
    """Threads and batches are set by the Modelfile or the request, which only its own API takes."""
    given = demand.body.get("options")
    options = given if isinstance(given, dict) else {}

    def option(name: str, value: int, why: str) -> Knob:
        note = f"Or put `PARAMETER {name} {value}` in the Modelfile, and create the model again."
        field = RequestField("options", {name: value}, note=note)
        return Knob(field, why, is_hunch=name not in options)

    if (kept_s := _kept_s(demand.body.get("keep_alive", -1))) <= demand.longest_pause_s:
        why = "the requests have the model unloaded"
        yield Knob(RequestField("keep_alive", None), why, needs_pause_s=kept_s)
    for count in dict.fromkeys((demand.cpus, demand.cores)):
        if count and count != options.get("num_thread") and not demand.has_gpu:
            why = f"it may use {demand.cores} cores with {demand.cpus} threads"
            yield option("num_thread", count, why)
    if options.get("num_batch") != _BATCH_TOKENS:
        yield option("num_batch", _BATCH_TOKENS, "its batches may be small")


LAUNCH = ServerLaunch(
    programs=(("ollama", "serve"), ("ollama", "start")),
    variable_prefixes=("OLLAMA_",),
    ready_page="/api/version",
    usual_port=11434,
    knobs=_knobs,
    request_knobs=request_knobs,
    # At its start it would delete the blobs that no model names, such as a download under way.
    copy_variables={"OLLAMA_NOPRUNE": "1", "OLLAMA_NO_CLOUD": "1"},
    address_variable="OLLAMA_HOST",
    serves_many_models=True,
)
