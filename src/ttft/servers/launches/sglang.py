"""Starting SGLang, from its source alone: `arg_groups/fields/` and `launch_server.py`."""

from collections.abc import Iterator

from ttft.servers.command import Option, ServerCommand
from ttft.servers.launch import Demand, Knob, ServerLaunch
from ttft.servers.remedy import Flags
from ttft.servers.sglang import SGLANG

_LEAST_DEFAULT_CHUNK_TOKENS = 2048
_SWITCHES = (
    "--disable-radix-cache",
    "--disable-overlap-schedule",
    "--skip-server-warmup",
    "--enable-hierarchical-cache",
    "--enable-prefill-delayer",
    "--allow-auto-truncate",
)


def _drop(flag: str) -> Flags:
    return Flags(SGLANG.name, drop=(flag,))


def _knobs(command: ServerCommand, demand: Demand) -> Iterator[Knob]:
    yield Knob(_drop("--disable-radix-cache"), "the prefix cache is off", is_about_cache=True)
    if (command.number("--max-running-requests") or demand.concurrency) < demand.concurrency:
        yield Knob(_drop("--max-running-requests"), f"{demand.concurrency} requests come at once")
    chunk_tokens = command.number("--chunked-prefill-size") or _LEAST_DEFAULT_CHUNK_TOKENS
    if 0 < chunk_tokens < _LEAST_DEFAULT_CHUNK_TOKENS or (
        chunk_tokens < 0 and demand.has_mixed_lengths
    ):
        yield Knob(_drop("--chunked-prefill-size"), "its chunks do not suit these prompts")
    yield Knob(_drop("--max-total-tokens"), "the cache may be small", is_about_cache=True)
    yield Knob(_drop("--num-continuous-decode-steps"), "a new request waits for several steps")
    yield Knob(_drop("--enable-prefill-delayer"), "it holds prompts back to batch them")
    yield Knob(_drop("--disable-overlap-schedule"), "the GPU waits for the scheduler")
    if demand.concurrency > 1:
        by_prefix = Flags(SGLANG.name, add=("--schedule-policy", "lpm"))
        yield Knob(by_prefix, "prompts that are cached could go first", is_hunch=True)


LAUNCH = ServerLaunch(
    programs=(("sglang", "serve"), ("-m", "sglang.launch_server")),
    variable_prefixes=("SGLANG_",),
    options=[Option((name,), is_switch=True) for name in _SWITCHES],
    usual_port=30000,
    knobs=_knobs,
    copy_drops=("--api-key", "--ssl-keyfile", "--ssl-certfile"),
)
