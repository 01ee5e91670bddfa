"""Starting llama-server, checked against b9222's `--help`."""

from collections.abc import Iterator

from ttft.servers.command import Option, ServerCommand
from ttft.servers.launch import Demand, Knob, ServerLaunch
from ttft.servers.llama_server import LLAMA_SERVER
from ttft.servers.remedy import Flags

_BATCH_TOKENS, _MICRO_BATCH_TOKENS = 2048, 512
_SLOTS = 4
_CACHE_RAM_MB = 8192
_CONTEXT_STEP_TOKENS = 4096
_OFF = ("off", "0", "false", "disabled")
_MORE_MEMORY = "It takes more memory."


def _option(names: str, variable: str = "", default: str = "") -> Option:
    flags = tuple(names.split())
    words = (flags[0], default) if default else ()
    return Option(flags, variable=variable and f"LLAMA_{variable}", default=words)


def _switch(names: str, is_on: bool = True) -> Option:
    """The first name turns it on."""
    flags = tuple(names.split())
    return Option(flags, is_switch=True, default=flags[:1] if is_on else ())


_OPTIONS = (
    _option("-m --model", "ARG_MODEL"),
    _option("--port", "ARG_PORT"),
    _option("-t --threads", "ARG_THREADS"),
    _option("-tb --threads-batch"),
    _option("-b --batch-size", "ARG_BATCH", str(_BATCH_TOKENS)),
    _option("-ub --ubatch-size", "ARG_UBATCH", str(_MICRO_BATCH_TOKENS)),
    _option("-c --ctx-size", "ARG_CTX_SIZE"),
    _option("-np --parallel", "ARG_N_PARALLEL"),
    _option("-fa --flash-attn", "ARG_FLASH_ATTN"),
    _option("-ctk --cache-type-k", "ARG_CACHE_TYPE_K", "f16"),
    _option("-ctv --cache-type-v", "ARG_CACHE_TYPE_V", "f16"),
    _option("-ngl --gpu-layers --n-gpu-layers", "ARG_N_GPU_LAYERS"),
    _option("--cache-ram -cram", "ARG_CACHE_RAM", str(_CACHE_RAM_MB)),
    _option("--slot-prompt-similarity -sps"),
    _option("--sleep-idle-seconds", default="-1"),
    _option("--ctx-checkpoints -ctxcp --swa-checkpoints", "ARG_CTX_CHECKPOINTS"),
    _option("--checkpoint-every-n-tokens -cpent"),
    _option("--reasoning -rea", "ARG_REASONING"),
    _option("--lookup-cache-dynamic -lcd"),
    _option("--api-key", "API_KEY"),
    _option("--log-file", "LOG_FILE"),
    _option("--api-prefix", "ARG_API_PREFIX"),
    _option("--ssl-key-file", "ARG_SSL_KEY_FILE"),
    _option("--ssl-cert-file", "ARG_SSL_CERT_FILE"),
    _switch("--cache-prompt --no-cache-prompt"),
    _switch("--warmup --no-warmup"),
    _switch("-cb --cont-batching -nocb --no-cont-batching"),
    _switch("-kvo --kv-offload -nkvo --no-kv-offload"),
    _switch("--repack -nr --no-repack"),
    _switch("--op-offload --no-op-offload"),
    _switch("-kvu --kv-unified -no-kvu --no-kv-unified", is_on=False),
)


def _knobs(command: ServerCommand, demand: Demand) -> Iterator[Knob]:
    yield from _cache_knobs(command, demand)
    yield from _speed_knobs(command, demand)
    yield from _hunches(command, demand)


def _cache_knobs(command: ServerCommand, demand: Demand) -> Iterator[Knob]:
    yield Knob(
        LLAMA_SERVER.adding("--cache-prompt"), "the prefix cache is off", is_about_cache=True
    )
    if 0 < (idle_s := command.number("--sleep-idle-seconds") or 0) < demand.longest_pause_s:
        stay = LLAMA_SERVER.adding("--sleep-idle-seconds", -1)
        yield Knob(stay, "it unloads the model in a pause", needs_pause_s=idle_s)
    cache_ram_mb = command.number("--cache-ram")
    if demand.conversations > 1 and cache_ram_mb is not None and 0 <= cache_ram_mb < _CACHE_RAM_MB:
        more = LLAMA_SERVER.adding("--cache-ram", _CACHE_RAM_MB, note=_MORE_MEMORY)
        yield Knob(more, "prompts that leave a slot are not kept", is_about_cache=True)
    if command.value("-sps") is not None:
        usual = Flags(LLAMA_SERVER.name, drop=("-sps",))
        yield Knob(usual, "a turn may miss the slot that holds its prompt", is_about_cache=True)
    slots = max(command.number("-np") or 0, 0) or _SLOTS
    if slots < (wanted := demand.prompts_to_hold):
        why = f"{wanted} prompts share {slots} slot{'s' if slots > 1 else ''}"
        flags = LLAMA_SERVER.adding("-np", wanted, "-kvu", *_context_flags(command, demand))
        yield Knob(flags, why, is_hunch=slots >= demand.concurrency and cache_ram_mb != 0)
    elif context := _context_flags(command, demand):
        flags = LLAMA_SERVER.adding(*context, "-kvu", note=_MORE_MEMORY)
        yield Knob(flags, "the prompts do not all fit the context", is_about_cache=True)


def _context_flags(command: ServerCommand, demand: Demand) -> list[object]:
    wanted_tokens = demand.longest_tokens * demand.prompts_to_hold
    if not 0 < (command.number("-c") or 0) < wanted_tokens:
        return []
    return ["-c", -(-wanted_tokens // _CONTEXT_STEP_TOKENS) * _CONTEXT_STEP_TOKENS]


def _speed_knobs(command: ServerCommand, demand: Demand) -> Iterator[Knob]:
    if demand.has_gpu:
        if command.number("-ngl") is not None and 0 <= (command.number("-ngl") or 0) < 99:
            yield Knob(LLAMA_SERVER.adding("-ngl", 999), "some layers may be on the CPU")
        yield Knob(LLAMA_SERVER.adding("-kvo", "--op-offload"), "attention runs on the CPU")
    counts = {name: command.number(name) or 0 for name in ("-t", "-tb")}
    if wrong := [k for k, n in counts.items() if n > 0 and n not in (demand.cores, demand.cpus)]:
        words = [word for name in wrong for word in (name, demand.cores)]
        yield Knob(LLAMA_SERVER.adding(*words), f"the machine has {demand.cores} cores")
    if command.value("-fa") in _OFF:
        yield Knob(LLAMA_SERVER.adding("-fa", "on"), "flash attention is off")
    sizes = {"-b": _BATCH_TOKENS, "-ub": _MICRO_BATCH_TOKENS}
    if small := [name for name in sizes if 0 < (command.number(name) or 0) < _MICRO_BATCH_TOKENS]:
        words = [word for name in small for word in (name, sizes[name])]
        yield Knob(LLAMA_SERVER.adding(*words), "its batches are small")
    plain = LLAMA_SERVER.adding("-ctk", "f16", "-ctv", "f16", note=_MORE_MEMORY)
    yield Knob(plain, "a quantised KV cache can slow attention")
    yield Knob(LLAMA_SERVER.adding("--repack"), "the weights are not laid out for this CPU")
    if demand.concurrency > 1:
        yield Knob(LLAMA_SERVER.adding("-cb"), "new requests wait for the running ones")


def _hunches(command: ServerCommand, demand: Demand) -> Iterator[Knob]:
    def hunch(why: str, *words: object) -> Knob:
        return Knob(LLAMA_SERVER.adding(*words), why, is_hunch=True)

    threads = command.number("-tb") or command.number("-t")
    for count in dict.fromkeys((demand.cpus, demand.cores)):
        if count != threads:
            yield hunch(f"it may use {demand.cores} cores with {demand.cpus} threads", "-tb", count)
    if demand.has_mixed_lengths:
        yield hunch("a short prompt waits for a whole batch of a long one", "-b", 256)
    if demand.has_gpu:
        yield hunch("a GPU is often quicker with larger batches", "-b", 2048, "-ub", 2048)
    else:
        yield hunch("a smaller batch may stay in the CPU's cache", "-ub", 128)
        needs_flash_attention = command.value("-ctv") not in (None, "f16", "bf16", "f32")
        if command.value("-fa") not in _OFF and not needs_flash_attention:
            yield hunch("some CPUs are quicker without flash attention", "-fa", "off")


LAUNCH = ServerLaunch(
    programs=(("llama-server",),),
    variable_prefixes=("LLAMA_", "GGML_"),
    options=_OPTIONS,
    usual_port=8080,
    knobs=_knobs,
    copy_drops=(
        "--api-key",
        "--api-key-file",
        "--api-prefix",
        "--ssl-key-file",
        "--ssl-cert-file",
        "--log-file",
        "--slot-save-path",
        "--lookup-cache-dynamic",
    ),
    weights_flag="-m",
)
