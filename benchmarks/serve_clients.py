"""`ttft serve` behind the clients that people run.

python -m benchmarks.serve_clients restart | prepare
unshare -n sh -c 'ip link set lo up; python -m benchmarks.serve_clients agents --codex PATH'
"""

import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from benchmarks import agents_sessions, servers
from benchmarks.agents import agents_parser, clean_home, parsed_offline
from benchmarks.agents_server import module_name, shell_calls
from benchmarks.serve_workloads import after_restart
from tests.support.processes import exported, served
from tests.support.tiny_models import TEMPLATE, write_safetensors_model
from ttft.apis.anthropic import MessagesServing
from ttft.engine.backends import backend_of
from ttft.engine.chat.requests import decoded
from ttft.engine.prepare import Preparer
from ttft.engine.settings import Kernels
from ttft.workload.text import WORDS

_ANSWER = ["Nothing", "ToChange"]
_AGENT_TIMEOUT_S = 120
_CONTEXT_TOKENS = 131_072  # The tiny model has about a token for each byte.


def _write_model(folder, agent):
    """It thinks and calls the agent's shell. It answers only once it is shown the output."""
    if not (call := shell_calls(f"cat {module_name(1)}").get(agent)):
        write_safetensors_model(folder, "qwen2", _ANSWER)
        return
    written = json.dumps({"name": call[0], "arguments": call[1]})
    script = ["<think>", "Hm.", "</think>", "<tool_call>", written, "</tool_call>", "<|im_end|>"]
    cue = "{% if 'Part 1.' in messages | map(attribute='content') | join %}<|seen|>{% endif %}"
    write_safetensors_model(folder, "qwen2", [*script, "<|seen|>", *_ANSWER], TEMPLATE + cue)


def _ask_once(agent, make_sessions, program, folder, flags):
    _write_model(folder, agent)
    out = folder / "out" / "records.jsonl"
    own_flags = ("--quantize", "f16", "--context", _CONTEXT_TOKENS, "--out", out, *flags)
    with served(folder, *own_flags) as server, clean_home(program) as (home, environment):
        session = make_sessions(program, server.root, home)[0]
        done = subprocess.run(
            [word.partition(" && ")[0] for word in session.command],
            env=environment | session.environment,
            cwd=home / "project",
            input=session.typed,
            capture_output=True,
            text=True,
            timeout=_AGENT_TIMEOUT_S,
        )
    is_shown = "".join(_ANSWER) in done.stdout
    print(f"{agent}: status {done.returncode}, {'shows' if is_shown else 'lacks'} the answer")
    for row in exported(out):
        print("  ", *(f"{key} {row[key]}" for key in ("ok", "input_tokens", "cached_tokens")))
    print(server.said[-1], "" if is_shown else done.stdout + done.stderr, flush=True)


def agents():
    """Each is asked one question. The model has two layers, and recites."""
    arguments, flags = parsed_offline(agents_parser(__doc__))
    sessions = {
        "aider": partial(agents_sessions.aider, questions=1),
        "opencode": agents_sessions.opencode,
        "codex": agents_sessions.codex,
        "qwen_code": agents_sessions.qwen_code,
    }
    for agent, make_sessions in sessions.items():
        if program := getattr(arguments, agent):
            with tempfile.TemporaryDirectory() as folder:
                _ask_once(agent, make_sessions, program, Path(folder), flags)


def restart():
    gguf = servers.demo_gguf()
    with tempfile.TemporaryDirectory() as folder:
        start_ours = partial(servers.ttft_serve, gguf, f"--cache-dir {folder}")
        print("ttft serve:", after_restart(start_ours, 0, tokens=5000), flush=True)
    # It keeps nothing across a restart, so its first start is as good as its second.
    start_theirs = partial(servers.llama_server, gguf, servers.BEST_LLAMA_FLAGS)
    print("llama-server:", after_restart(start_theirs, 0, tokens=5000, starts=1))


def prepare():
    rng = random.Random(0)

    def words(count):
        return " ".join(rng.choices(WORDS, k=count))

    def exchange():
        return [{"role": role, "content": words(95)} for role in ("assistant", "user")]

    for kernels in (Kernels.OPENVINO, Kernels.LLAMA):
        model = backend_of(kernels).load_model(Path(servers.demo_gguf()), has_weights=False)
        preparer, times_ms = Preparer(model, 1 << 15), []
        schema = {"type": "object", "properties": {"path": {"type": "string"}}}
        tools = [
            {"name": f"t{n}", "description": words(200), "input_schema": schema} for n in range(20)
        ]
        messages = [each for _ in range(55) for each in exchange()][1:]
        body = {"system": words(4000), "tools": tools, "messages": messages}
        for _ in range(8):
            messages += exchange()
            raw, began_s = json.dumps(body).encode(), time.perf_counter()
            prepared = preparer.prepare(MessagesServing(decoded(raw), "", "", 0).neutral(), True)
            times_ms.append(1000 * (time.perf_counter() - began_s))
        print(
            f"{kernels}: {prepared.generation.request.prompt_tokens:,} tokens in "
            f"{statistics.median(times_ms[1:]):.1f} ms, and {times_ms[0]:.1f} ms when all are new"
        )


if __name__ == "__main__":
    {each.__name__: each for each in (agents, restart, prepare)}[sys.argv.pop(1)]()
