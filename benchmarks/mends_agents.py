"""What a server computes for real coding agents, with and without `ttft run --mend`.

    unshare -n sh -c 'ip link set lo up; python -m benchmarks.mends_agents --aider PATH'

The server is the stand-in of `benchmarks.agents`. Flags that this script does not know take the
place of `--mend`.
"""

import json

from benchmarks.agents import SESSIONS, agents_parser, parsed_offline, run_sessions
from benchmarks.agents_server import agents_server


def server_log(name, program, arguments, flags):
    out = arguments.out / f"{name}-{'mended' if flags else 'plain'}.jsonl"
    with agents_server(arguments.slots) as (url, truths):
        _, said = run_sessions(SESSIONS[name][1], program, url, out, flags)
    out.with_suffix(".truth.jsonl").write_text("".join(json.dumps(t) + "\n" for t in truths))
    out.with_suffix(".txt").write_text(said)
    return truths


def figures(truths):
    """What is computed counts the notes that a mend adds, and the requests that it sends."""
    first = next(truth for truth in truths if truth["kind"] == "main")
    later = [truth for truth in truths if truth is not first]
    return [
        len(truths),
        sum(truth["recomputed_tokens"] for truth in later),
        sum(truth["input_tokens"] - truth["cached_tokens"] for truth in later),
    ]


def main():
    arguments, flags = parsed_offline(agents_parser(__doc__))
    print("Each figure is without, then with. The first prompt is left out of the tokens.")
    print("| session | requests | tokens computed again | all tokens computed |")
    for name, (agent, _) in SESSIONS.items():
        if program := getattr(arguments, agent):
            plain = figures(server_log(name, program, arguments, []))
            mended = figures(server_log(name, program, arguments, flags or ["--mend"]))
            pairs = (f"{one:,} / {other:,}" for one, other in zip(plain, mended, strict=True))
            print(f"| {name} | {' | '.join(pairs)} |", flush=True)


if __name__ == "__main__":
    main()
