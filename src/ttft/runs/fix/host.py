"""What this machine has for a server, and whether two copies of one fit it."""

import contextlib
import os
import platform
import subprocess
from pathlib import Path

import psutil

from ttft.servers.launch import ServerLaunch
from ttft.servers.launches import program_end

_ROOM_FACTOR = 1.5  # A trial's copy may take more memory than the first.
_NVIDIA_QUERY = ("nvidia-smi", "--query-gpu=memory.free", "--format=csv,noheader,nounits")
_QUERY_WITHIN_S = 10
_PROGRAM_WORDS = 4  # An interpreter or a launcher may come first. Later words are arguments.


def usable_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def free_gpu_mb() -> list[int]:
    """Of each NVIDIA GPU."""
    with contextlib.suppress(OSError, subprocess.SubprocessError, ValueError):
        said = subprocess.check_output(
            _NVIDIA_QUERY, stderr=subprocess.DEVNULL, timeout=_QUERY_WITHIN_S
        )
        return list(map(int, said.split()))
    return []


def has_gpu() -> bool:
    is_apple_silicon = (platform.system(), platform.machine()) == ("Darwin", "arm64")
    return is_apple_silicon or _has_unmeasured_gpu() or bool(free_gpu_mb())


def has_room_for_another(memory_bytes: int, free_gpu_mb_before: list[int]) -> bool:
    """A copy that found the GPU full would fail, or fall back to the CPU and seem slow."""
    gpus = zip(free_gpu_mb_before, free_gpu_mb(), strict=False)
    if any(free_mb < _ROOM_FACTOR * (before_mb - free_mb) for before_mb, free_mb in gpus):
        return False
    has_memory: bool = psutil.virtual_memory().available >= _ROOM_FACTOR * memory_bytes
    return has_memory and not _has_unmeasured_gpu()


def running_copy(launch: ServerLaunch) -> int | None:
    """The process id of such a server that somebody else started."""
    ours = {os.getpid(), *(each.pid for each in psutil.Process().parents())}
    for process in psutil.process_iter(["cmdline"]):
        words = (process.info["cmdline"] or [])[:_PROGRAM_WORDS]
        if process.pid not in ours and "--" not in words and program_end(words, launch):
            return int(process.pid)
    return None


def _has_unmeasured_gpu() -> bool:
    return Path("/dev/kfd").exists()  # AMD's.
