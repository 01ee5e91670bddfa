"""Starting this project's own server."""

from collections.abc import Iterator

from ttft.schedule.policy import Policy
from ttft.servers.command import Option, ServerCommand
from ttft.servers.launch import Demand, Knob, ServerLaunch
from ttft.servers.ttft_serve import TTFT_SERVE


def _knobs(command: ServerCommand, demand: Demand) -> Iterator[Knob]:
    threads = command.number("--threads") or demand.cores
    if threads not in (demand.cores, demand.cpus):
        yield Knob(TTFT_SERVE.dropping("--threads"), f"the machine has {demand.cores} cores")
    if threads != demand.cpus:
        why = f"it may use {demand.cores} cores with {demand.cpus} threads"
        yield Knob(TTFT_SERVE.adding("--threads", demand.cpus), why, is_hunch=True)
    if demand.has_gpu:
        yield Knob(TTFT_SERVE.dropping("--gpu-layers"), "some layers may be on the CPU")
    if (command.number("--slots") or demand.concurrency) < demand.concurrency:
        yield Knob(TTFT_SERVE.adding("--slots", demand.concurrency), "requests wait for a slot")
    if demand.conversations > 1:
        why = "prompts that leave the KV cache may not be kept"
        yield Knob(TTFT_SERVE.dropping("--cache-ram"), why, is_about_cache=True)
    wanted_tokens = demand.longest_tokens * demand.prompts_to_hold
    if (command.number("--context") or wanted_tokens) < wanted_tokens:
        larger = TTFT_SERVE.adding("--context", 1 << wanted_tokens.bit_length())
        yield Knob(larger, "the prompts do not all fit the context", is_about_cache=True)
    yield Knob(TTFT_SERVE.dropping("--kv-precision"), "a quantised KV cache can slow attention")
    yield Knob(TTFT_SERVE.dropping("--itl-target"), "short steps read a prompt slowly")
    if demand.concurrency > 1:
        yield Knob(
            TTFT_SERVE.adding("--policy", Policy.FIRST_TOKEN),
            "its policy does not favour first tokens",
        )


LAUNCH = ServerLaunch(
    programs=(("ttft", "serve"),),
    variable_prefixes=("TTFT_API_KEY",),
    options=(
        Option(("--policy",), default=("--policy", Policy.FIRST_TOKEN)),
        Option(("--api-key",), variable="TTFT_API_KEY"),
    ),
    usual_port=8000,
    knobs=_knobs,
    copy_drops=("--api-key", "--out", "--cache-dir", "--cache-disk"),
)
