"""Starting vLLM, checked against 0.32: `engine/arg_utils.py` and `platforms/cpu.py`."""

from collections.abc import Iterator

from ttft.servers.command import Option, ServerCommand
from ttft.servers.launch import Demand, Knob, ServerLaunch
from ttft.servers.remedy import Variable
from ttft.servers.vllm import VLLM

_LEAST_DEFAULT_STEP_TOKENS = 2048
_LARGE_STEP_TOKENS = 8192
_CHUNK_TOKENS = 512


def _switch(name: str, is_on: bool) -> Option:
    names = (f"--{name}", f"--no-{name}")
    return Option(names, is_switch=True, default=names[:1] if is_on else names[1:])


_OPTIONS = (
    _switch("enable-prefix-caching", is_on=True),
    _switch("enable-chunked-prefill", is_on=True),
    _switch("enforce-eager", is_on=False),
    Option(("--api-key",), variable="VLLM_API_KEY"),
)


def _knobs(command: ServerCommand, demand: Demand) -> Iterator[Knob]:
    yield Knob(
        VLLM.adding("--enable-prefix-caching"), "the prefix cache is off", is_about_cache=True
    )
    if (command.number("--max-num-seqs") or demand.concurrency) < demand.concurrency:
        yield Knob(VLLM.dropping("--max-num-seqs"), f"{demand.concurrency} requests come at once")
    if 0 < (command.number("--max-num-batched-tokens") or 0) < _LEAST_DEFAULT_STEP_TOKENS:
        yield Knob(VLLM.dropping("--max-num-batched-tokens"), "its steps are small")
    if not demand.has_mixed_lengths:
        yield Knob(
            VLLM.dropping("--long-prefill-token-threshold"), "each prompt is read in small chunks"
        )
    elif not command.number("--long-prefill-token-threshold"):
        chunks = VLLM.adding(
            "--enable-chunked-prefill", "--long-prefill-token-threshold", _CHUNK_TOKENS
        )
        yield Knob(chunks, "short prompts wait behind long ones")
    yield Knob(
        VLLM.dropping("--num-gpu-blocks-override"), "the cache may be small", is_about_cache=True
    )
    if demand.has_gpu:
        yield Knob(VLLM.dropping("--cpu-offload-gb"), "some weights are in the CPU's memory")
        graphs = VLLM.adding("--no-enforce-eager", note="It then takes longer to start.")
        yield Knob(graphs, "CUDA graphs are off")
        if demand.longest_tokens * demand.concurrency > _LEAST_DEFAULT_STEP_TOKENS:
            larger = VLLM.adding("--max-num-batched-tokens", _LARGE_STEP_TOKENS)
            yield Knob(larger, "a GPU is often quicker with larger steps", is_hunch=True)
    elif (threads := command.variables.get("OMP_NUM_THREADS")) not in (None, str(demand.cpus)):
        more = Variable(VLLM.name, "OMP_NUM_THREADS", str(demand.cpus))
        yield Knob(more, f"it has {threads} of {demand.cpus} threads", is_hunch=True)


LAUNCH = ServerLaunch(
    programs=(("vllm", "serve"), ("-m", "vllm.entrypoints.openai.api_server")),
    variable_prefixes=("VLLM_", "OMP_NUM_THREADS"),
    options=_OPTIONS,
    usual_port=8000,
    knobs=_knobs,
    copy_drops=("--api-key", "--uds", "--ssl-keyfile", "--ssl-certfile", "--log-config-file"),
    copy_variables={"VLLM_NO_USAGE_STATS": "1"},
)
