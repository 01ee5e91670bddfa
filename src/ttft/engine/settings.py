"""How an engine is set up. Importing this loads no kernels."""

import os
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from ttft.schedule.policy import Policy

DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class KvType(StrEnum):
    F16 = "f16"
    Q8_0 = "q8_0"
    Q4_0 = "q4_0"


class Kernels(StrEnum):
    AUTO = "auto"
    LLAMA = "llama"
    OPENVINO = "openvino"
    OPENVINO_BF16 = "openvino-bf16"
    OPENVINO_F32 = "openvino-f32"


@dataclass(frozen=True, slots=True)
class EngineSettings:
    threads: int | None = None
    context_tokens: int | None = None
    slots: int = 16
    policy: Policy = Policy.FIRST_TOKEN
    itl_target_ms: float | None = None
    kv_type: KvType = KvType.F16
    cache_ram_mb: int = 1024
    cache_dir: Path | None = None
    cache_disk_mb: int = 8192


def default_threads() -> int:
    """Physical cores, as the kernels gain nothing from a core's second thread."""
    cpus = (
        os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    )
    try:
        topology = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
        return len({Path(topology.format(cpu)).read_text() for cpu in cpus})
    except OSError:
        return max(len(cpus) // 2, 1)
