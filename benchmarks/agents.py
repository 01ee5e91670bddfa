"""Real coding agents under `ttft run`: is every turn's figure what the server's own log says?

    unshare -n sh -c 'ip link set lo up; python -m benchmarks.agents --aider PATH --codex PATH'

Each agent finds the server in its own settings, as it would without ttft. Flags that this script
does not know go to `ttft run`. `--real-model` asks aider's questions of llama-server instead,
once as aider comes and once with the flag that ttft advises.
"""

import argparse
import json
import os
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from benchmarks import agents_sessions
from benchmarks.agents_server import agents_server
from tests.support.processes import TTFT, ttft_json

SESSIONS = {
    "aider": ("aider", agents_sessions.aider),
    "aider-edits": ("aider", agents_sessions.aider_edits),
    "opencode": ("opencode", agents_sessions.opencode),
    "codex": ("codex", agents_sessions.codex),
    "qwen-code": ("qwen_code", agents_sessions.qwen_code),
}
COLUMNS = ("input_tokens", "cached_tokens", "new_tokens", "recomputed_tokens", "wait_ms")
_SESSION_TIMEOUT_S = 600


@contextmanager
def clean_home(program):
    """With a repository in `project`. Also yields an environment that holds nothing of ours."""
    with tempfile.TemporaryDirectory() as folder:
        home = Path(folder)
        environment = {
            "HOME": folder,
            "PATH": f"{Path(program).parent}:{os.defpath}",
            "LANG": "C.UTF-8",
            "OPENAI_API_KEY": "dummy",
            "PYTHONPATH": os.environ.get("PYTHONPATH", ""),
        }
        agents_sessions.make_repository(home / "project", environment)
        yield home, environment


def run_sessions(make_sessions, program, url, out, flags):
    """Returns the turns, and all that `ttft run` and the agent said on standard error."""
    with clean_home(program) as (home, environment):
        out.unlink(missing_ok=True)
        said = ""
        for session in make_sessions(program, url, home):
            done = subprocess.run(
                [*TTFT, "run", "--out", out, *flags, "--", *session.command],
                env=environment | session.environment,
                cwd=home / "project",
                input=session.typed,
                capture_output=True,
                text=True,
                timeout=_SESSION_TIMEOUT_S,
            )
            assert done.returncode == 0, done.stderr
            said += done.stderr
    return ttft_json("diagnose", out, "--turns")["turns"], said


def against_known_cache(name, program, arguments, flags):
    out = arguments.out / f"{name}.jsonl"
    with agents_server(arguments.slots) as (url, truths):
        turns, said = run_sessions(SESSIONS[name][1], program, url, out, flags)
    out.with_suffix(".truth.jsonl").write_text("".join(json.dumps(t) + "\n" for t in truths))
    out.with_suffix(".txt").write_text(said)
    truths.sort(key=lambda truth: truth["arrived_at"])
    pairs = list(zip(turns, truths, strict=True))
    errors = [max(abs(turn[key] - truth[key]) for turn, truth in pairs) for key in COLUMNS]
    clients = ", ".join({turn["client"] or "unnamed" for turn in turns})
    recomputed_tokens = sum(truth["recomputed_tokens"] for truth in truths)
    figures = [f"{figure:,.0f}" for figure in (len(turns), recomputed_tokens, *errors)]
    print(f"| {name} | {clients} | {' | '.join(figures)} |", flush=True)


def on_real_model(program, arguments, flags):
    from benchmarks.servers import demo_gguf, llama_server

    gguf = arguments.gguf or demo_gguf()
    for name, aiders_flags in [("real-model", []), ("real-advised", ["--map-refresh", "files"])]:
        sessions = partial(agents_sessions.aider, questions=4, flags=aiders_flags)
        with llama_server(gguf, "-np 1 -c 8192 -n 16") as url:
            _, said = run_sessions(sessions, program, url, arguments.out / f"{name}.jsonl", flags)
        print(said, flush=True)


def agents_parser(description):
    parser = argparse.ArgumentParser(description=description, allow_abbrev=False)
    for agent in ("aider", "opencode", "codex", "qwen-code"):
        parser.add_argument(f"--{agent}", metavar="PATH")
    parser.add_argument("--slots", type=int, default=1, help="Prompts that the server keeps.")
    parser.add_argument("--out", type=Path, default=Path("ttft-runs/agents"))
    return parser


def parsed_offline(parser):
    """Also returns the flags that are left for `ttft run`."""
    arguments, flags = parser.parse_known_args()
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        parser.error("Agents call home. Run this in a network namespace that has loopback only.")
    arguments.out = arguments.out.absolute()
    arguments.out.mkdir(parents=True, exist_ok=True)
    return arguments, flags


def main():
    parser = agents_parser(__doc__)
    parser.add_argument("--real-model", action="store_true")
    parser.add_argument("--gguf", help="For --real-model. Default: the demo model.")
    arguments, flags = parsed_offline(parser)
    if arguments.real_model:
        return on_real_model(arguments.aider, arguments, flags)

    print("The last five columns are each figure's largest error.")
    print(f"| session | named | requests | recomputed in all | {' | '.join(COLUMNS)} |")
    for name, (agent, _) in SESSIONS.items():
        if program := getattr(arguments, agent):
            against_known_cache(name, program, arguments, flags)


if __name__ == "__main__":
    main()
