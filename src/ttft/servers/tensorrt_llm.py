"""TensorRT-LLM, checked against 1.0, and NIM, which wraps it. They are only predicted for."""

from dataclasses import replace

from ttft.schedule.policy import Policy
from ttft.servers.runtime import Runtime, Setup, datacentre_variations
from ttft.servers.server import Server


def _flags(setup: Setup) -> str:
    sizes = f"--max_num_tokens {setup.batch_tokens} --max_batch_size {setup.slots}"
    return f"{sizes} --enable_chunked_prefill"


_RUNTIME = Runtime(
    name="tensorrt-llm",
    kernels="tensorrt",
    defaults=lambda device: Setup(policy=Policy.DECODE_FIRST, slots=1024, batch_tokens=8192),
    variations=lambda start, itl_limit_ms: datacentre_variations(start),
    flags=_flags,
    commands=lambda setup: [f"trtllm-serve MODEL {_flags(setup)}"],
    parallel_flag="--tp_size",
)

TENSORRT_LLM = Server(name="TensorRT-LLM", other_names=("trt-llm",), runtime=_RUNTIME)
NIM = Server(
    name="NIM",
    runtime=replace(
        _RUNTIME,
        name="nim",
        commands=lambda setup: [f"# Give NIM's TensorRT-LLM backend the equal of: {_flags(setup)}"],
        parallel_flag=None,
    ),
)
