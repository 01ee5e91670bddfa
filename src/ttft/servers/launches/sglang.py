"""Starting SGLang, from its source alone: `arg_groups/fields/` and `launch_server.py`."""

from collections.abc import Iterator

from ttft.servers.command import Option, ServerCommand
from ttft.servers.launch import Demand, Knob, ServerLaunch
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


def _knobs(command: ServerCommand, demand: Demand) -> Iterator[Knob]:
    yield Knob(
        SGLANG.dropping("--disable-radix-cache"), "the prefix cache is off", is_about_cache=True
    )
    if (command.number("--max-running-requests") or demand.concurrency) < demand.concurrency:
        yield Knob(
            SGLANG.dropping("--max-running-requests"), f"{demand.concurrency} requests come at once"
        )
    chunk_tokens = command.number("--chunked-prefill-size") or _LEAST_DEFAULT_CHUNK_TOKENS
    if 0 < chunk_tokens < _LEAST_DEFAULT_CHUNK_TOKENS or (
        chunk_tokens < 0 and demand.has_mixed_lengths
    ):
        yield Knob(
            SGLANG.dropping("--chunked-prefill-size"), "its chunks do not suit these prompts"
        )
    yield Knob(SGLANG.dropping("--max-total-tokens"), "the cache may be small", is_about_cache=True)
    yield Knob(
        SGLANG.dropping("--num-continuous-decode-steps"), "a new request waits for several steps"
    )
    yield Knob(SGLANG.dropping("--enable-prefill-delayer"), "it holds prompts back to batch them")
    yield Knob(SGLANG.dropping("--disable-overlap-schedule"), "the GPU waits for the scheduler")
    if demand.concurrency > 1:
        by_prefix = SGLANG.adding("--schedule-policy", "lpm")
        yield Knob(by_prefix, "prompts that are cached could go first", is_hunch=True)


LAUNCH = ServerLaunch(
    programs=(("sglang", "serve"), ("-m", "sglang.launch_server")),
    variable_prefixes=("SGLANG_",),
    options=[Option((name,), is_switch=True) for name in _SWITCHES],
    usual_port=30000,
    knobs=_knobs,
    copy_drops=("--api-key", "--ssl-keyfile", "--ssl-certfile"),
)
