"""The options that say what is to be predicted for: the machine, and how its server is set up."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ttft.cli import options
from ttft.cli.options import count_option, milliseconds_option
from ttft.cli.pool_flags import PoolFlags
from ttft.errors import InputError
from ttft.predict.precisions import PRECISIONS
from ttft.schedule.policy import Policy

if TYPE_CHECKING:
    from ttft.predict.machine import Machine
    from ttft.servers.runtime import Setup
    from ttft.workload.load import Load

MODEL_HELP = "A known name, a hub id, a config.json or a GGUF."
HARDWARE_HELP = "A known name, a doctor's profile, or tflops=N,bandwidth=GB/S,memory=GB."
ENGINE_HELP = (
    "vllm, sglang, tensorrt-llm, nim, llama.cpp, ollama, ttft. "
    "Default: vllm, or llama.cpp for a GGUF."
)
PRECISION_HELP = f"Of the weights: {', '.join(PRECISIONS)}."
MAX_DEVICES = 64
# The KV cache that a machine must have room for, beside the weights.
_REQUESTS_OF_ROOM = 4
_LEAST_ROOM_TOKENS = 4096
_USUAL_BATCH_TOKENS = 2048
KvPrecision = Annotated[
    str | None, typer.Option(metavar="P", help="Of the KV cache. Default: fp16.")
]
CpuLayers = Annotated[
    int | None, count_option("Left on the CPU. Default: those that llama.cpp can't fit.", 0)
]
ProfiledModel = Annotated[
    str | None,
    typer.Option(metavar="MODEL", help="What a profile measured, to scale it to --model."),
]


@dataclass(frozen=True)
class MachineFlags:
    profile: options.ProfileFile = None
    model: Annotated[str | None, typer.Option("--model", metavar="MODEL", help=MODEL_HELP)] = None
    hardware: Annotated[str | None, typer.Option(metavar="NAME", help=HARDWARE_HELP)] = None
    engine: Annotated[str | None, typer.Option(metavar="NAME", help=ENGINE_HELP)] = None
    precision: Annotated[str | None, typer.Option(metavar="P", help=PRECISION_HELP)] = None
    tensor_parallel: Annotated[int, count_option("Devices in a replica.", 1, MAX_DEVICES)] = 1
    kv_precision: KvPrecision = None
    cpu_layers: CpuLayers = None
    profiled_model: ProfiledModel = None

    def machine(self, load: "Load") -> "Machine":
        from ttft.predict.machine import Wish, find_machine

        if (self.profile is None) == (self.hardware is None):
            raise InputError("Give a doctor's --profile, or else --hardware and --model.")
        if self.profile and not self.profile.exists():
            raise InputError(f"No such file or folder: {self.profile}.")
        wish = Wish(
            self.hardware or str(self.profile),
            model=self.model,
            engine=self.engine,
            precision=self.precision,
            devices=self.tensor_parallel,
            kv_precision=self.kv_precision,
            cpu_layers=self.cpu_layers,
            profiled_model=self.profiled_model,
        )
        _, tokens_each = load.estimate()
        return find_machine(wish, max(_REQUESTS_OF_ROOM * round(tokens_each), _LEAST_ROOM_TOKENS))

    def files(self) -> list[Path]:
        paths = [Path(name) for name in (self.profile, self.hardware, self.model) if name]
        return [path for path in paths if not path.is_dir()]


@dataclass(frozen=True)
class SetupFlags(PoolFlags):
    """Whatever is not given is as the engine has it by default."""

    policy: Annotated[
        Policy | None, typer.Option("--policy", metavar="POLICY", help=f"{', '.join(Policy)}.")
    ] = None
    slots: Annotated[int | None, count_option("Requests that run at once.", 1, 8192)] = None
    batch_tokens: Annotated[int | None, count_option("Tokens in a step.", 8)] = None
    chunk_tokens: Annotated[int | None, count_option("Tokens of one prompt in a step.", 8)] = None
    itl_target: Annotated[
        float | None, milliseconds_option("Bound steps by time instead, as ttft serve does.")
    ] = None
    context: Annotated[
        int | None, count_option("Tokens of KV cache, shared by all requests.", 64, 1 << 26)
    ] = None
    static: Annotated[
        bool, typer.Option("--static", help="Start a batch only when the last has ended.")
    ] = False
    prefix_cache: Annotated[bool | None, typer.Option(help="Reuse prefixes.")] = None
    transfer_time: Annotated[
        float | None,
        milliseconds_option("To move 1,000 tokens of KV between pools. Default: at 25 GB/s."),
    ] = None

    def setup(self, machine: "Machine") -> "Setup":
        from ttft.predict.setup import default_setup

        by_tokens = self.batch_tokens or self.chunk_tokens
        if self.itl_target and by_tokens:
            raise InputError("Bound steps by --itl-target or by tokens, not both.")
        inner = (self.policy, self.slots, by_tokens, self.itl_target, self.context, self.static)
        if machine.is_black_box and any(inner):
            raise InputError("The profiled server's scheduler is unknown. Name one with --engine.")
        usual = default_setup(machine)
        batch_tokens = (
            self.batch_tokens or usual.batch_tokens or (by_tokens and _USUAL_BATCH_TOKENS)
        )
        if self.prefix_cache is not None:
            usual = replace(usual, has_prefix_cache=self.prefix_cache)
        if self.transfer_time is not None:
            usual = replace(usual, transfer_token_ms=self.transfer_time / 1000)
        return replace(
            usual,
            policy=self.policy or usual.policy,
            slots=self.slots or usual.slots,
            batch_tokens=None if self.itl_target else batch_tokens,
            chunk_tokens=self.chunk_tokens,
            itl_target_ms=self.itl_target,
            kv_tokens=self.context or usual.kv_tokens,
            is_static=self.static,
            replicas=self.decoders,
            prefill_workers=self.prefillers,
            routing=self.routing,
        )
