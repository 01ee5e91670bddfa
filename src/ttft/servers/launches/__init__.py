"""The servers that `ttft fix` can start, one file each, and how to find one by its command."""

import re
from collections.abc import Mapping, Sequence

from ttft.errors import InputError
from ttft.servers.command import ServerCommand
from ttft.servers.launch import ServerLaunch
from ttft.servers.launches import llama_server, ollama, sglang, ttft_serve, vllm
from ttft.servers.llama_server import LLAMA_SERVER
from ttft.servers.ollama import OLLAMA
from ttft.servers.server import Server
from ttft.servers.sglang import SGLANG
from ttft.servers.ttft_serve import TTFT_SERVE
from ttft.servers.vllm import VLLM

LAUNCHES: dict[Server, ServerLaunch] = {
    LLAMA_SERVER: llama_server.LAUNCH,
    OLLAMA: ollama.LAUNCH,
    VLLM: vllm.LAUNCH,
    SGLANG: sglang.LAUNCH,
    TTFT_SERVE: ttft_serve.LAUNCH,
}

# What these start is no child of ours, so it could not be stopped for certain.
_DETACHING = ("docker", "podman", "nerdctl", "kubectl", "ssh", "sudo", "systemctl", "systemd-run")
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_INSTEAD = "Start it yourself, and give ttft fix its URL."


def program_end(words: Sequence[str], launch: ServerLaunch) -> int | None:
    """Where the server's own arguments begin, if these words start it."""
    names = tuple(re.split(r"[/\\]", word)[-1].removesuffix(".exe") for word in words)
    for start in range(len(names)):
        for program in launch.programs:
            if names[start : start + len(program)] == program:
                return start + len(program)
    return None


def read_command(
    words: Sequence[str], inherited: Mapping[str, str]
) -> tuple[Server, ServerCommand]:
    """Variables may stand before the program, as in a shell, with or without `env`."""
    words, given = list(words), {}
    if words[:1] == ["env"] and not "".join(words[1:2]).startswith("-"):
        del words[0]
    while words and (assignment := _ASSIGNMENT.fullmatch(words[0])):
        given[assignment[1]] = assignment[2]
        del words[0]
    if not words:
        raise InputError("After --, give the command that starts your server.")
    if (launcher := words[0].rpartition("/")[2]) in _DETACHING:
        raise InputError(f"ttft can't be sure of stopping what {launcher} starts. {_INSTEAD}")
    for server, launch in LAUNCHES.items():
        if end := program_end(words, launch):
            own = {k: v for k, v in inherited.items() if k.startswith(launch.variable_prefixes)}
            program, arguments = tuple(words[:end]), tuple(words[end:])
            return server, ServerCommand(program, arguments, own | given, launch.options)
    known = ", ".join(" ".join(each.programs[0]) for each in LAUNCHES.values())
    raise InputError(f"ttft fix knows the settings of {known}. For another server: {_INSTEAD}")
