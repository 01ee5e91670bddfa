"""Plant faults in real servers through their own settings, and see whether ttft names them.

    python -m benchmarks.real_faults [--vllm PATH] [--litellm PATH] [--aider PATH] [--cure]

A case whose program is missing is skipped. aider tries to reach the internet, so its case runs
only where loopback is the only network, as it is after `unshare -rn` and `ip link set lo up`.
"""

import argparse
import json
import os
import shutil
import socket
import statistics
import sys
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

from benchmarks import real_faults_apps as apps
from benchmarks.real_faults_cases import CASES, ollama_server
from benchmarks.servers import LITELLM_KEY
from tests.support.processes import exported, proxied, ttft_json

# One target for healthy and faulty cases alike. It suits the demo model on one core.
TARGET_MS = 2500
# A late turn of the applications' conversation.
DOCTOR_FLAGS = "--input-tokens 640 --shared-tokens 560 --output-tokens 24 --budget 25"


def missing(case, programs):
    """What the case needs and this machine lacks."""
    names = case.name.split("-")
    needed = [name for name in programs if name in names]
    if "litellm" in names or "nginx" in names:
        needed.append("llama")
    for name in needed:
        if not shutil.which(programs[name]):
            return programs[name]
    if "aider" in needed and _has_a_network():
        return "network namespace"
    return None


def _has_a_network():
    return any(name != "lo" for _, name in socket.if_nameindex())


def examined(case, programs, folder):
    with case.stack(case, programs) as [url, *behind]:
        flags = [*DOCTOR_FLAGS.split(), "--target", TARGET_MS, "--model", "demo", "--out", folder]
        if behind:
            flags += ["--behind", behind[0]]
        return ttft_json("doctor", url, *flags, env=os.environ | {"TTFT_API_KEY": LITELLM_KEY})


def record_traffic(case, programs, records):
    """Return the mean wait in ms, as the application timed it."""
    records.unlink(missing_ok=True)
    with case.stack(case, programs) as [url, *_], proxied(url, "--out", records) as proxy:
        client = apps.OllamaChat if case.stack is ollama_server else apps.OpenAiChat
        chat = client(proxy.url, case.fields)
        if case.app is apps.aider_questions:
            apps.aider_questions(chat, programs["aider"], case.aider_flags)
        else:
            case.app(chat)
    # aider does not time itself.
    return statistics.fmean(chat.waits_ms or [row["ttft_ms"] for row in exported(records)])


def _changed_flags(flags, remedy):
    """A flag that is dropped, or given anew, goes with its values."""
    names = {word for word in remedy.get("add", []) + remedy.get("drop", []) if _is_flag(word)}
    kept = []
    is_kept = True
    for word in flags.split():
        if _is_flag(word):
            is_kept = word not in names
        if is_kept:
            kept.append(word)
    return " ".join(kept + remedy.get("add", []))


def _is_flag(word):
    return word.startswith("-") and not word[1:].isdigit()


def with_remedy(case, remedy):
    """The case as the remedy changes it, or None if that takes a person."""
    program = remedy.get("program", "").lower()
    is_for_server = program.startswith(case.name.split("-")[0])
    match remedy["kind"]:
        case "flags" if program == "aider":
            return replace(case, aider_flags=tuple(remedy.get("add", [])))
        case "flags" if is_for_server:
            return replace(case, flags=_changed_flags(case.flags, remedy))
        case "env" if is_for_server:
            return replace(case, environment=case.environment | {remedy["name"]: remedy["value"]})
        case "request-field":
            return replace(case, fields=case.fields | {remedy["name"]: remedy["value"]})
    return None


def cured_ms(case, programs, finding, folder):
    """The mean wait with the first remedy that a program can apply, if there is one."""
    for remedy in finding["remedies"]:
        if changed := with_remedy(case, remedy):
            return record_traffic(changed, programs, folder / "cured.jsonl")
    return None


def verdict(case, cause):
    if cause == case.expected:
        return "right"
    return "unexplained" if cause == "unexplained" else "wrong"


def run(case, programs, folder, cure):
    folder.mkdir(parents=True, exist_ok=True)
    waits = ""
    if case.app:
        records = folder / "records.jsonl"
        waits = f"{record_traffic(case, programs, records):.0f} ms"
        result = ttft_json("diagnose", records, "--target", TARGET_MS)
    else:
        result = examined(case, programs, folder)
    (folder / "result.json").write_text(json.dumps(result, indent=2))

    first = next(iter(result["findings"]), None)
    cause = first["cause"] if first else None
    if cure and case.app and first and (after_ms := cured_ms(case, programs, first, folder)):
        waits += f", and {after_ms:.0f} ms with the remedy"
    outcome = verdict(case, cause)
    print_row(case.name, case.expected or "none", cause or "none", outcome, waits)
    return outcome


def print_row(name, expected, found, outcome, waits):
    print(f"{name:28} {expected:18} {found:18} {outcome:12} {waits}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in ("vllm", "litellm", "aider"):
        parser.add_argument(f"--{name}", default=name, metavar="PATH")
    names = [case.name for case in CASES]
    parser.add_argument("--only", action="append", choices=names, metavar="NAME")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep each case's records here")
    parser.add_argument("--cure", action="store_true", help="rerun with the finding's remedy")
    options = parser.parse_args()
    programs = {
        "llama": "llama-server",
        "ollama": "ollama",
        "nginx": "nginx",
        "vllm": options.vllm,
        "litellm": options.litellm,
        "aider": options.aider,
    }

    outcomes = Counter()
    print_row("Case", "Expected", "First finding", "Result", "Mean wait")
    with tempfile.TemporaryDirectory() as scratch:
        for case in CASES:
            if options.only and case.name not in options.only:
                continue
            if lacking := missing(case, programs):
                print_row(case.name, case.expected or "none", "", "skipped", f"no {lacking}")
                outcomes["skipped"] += 1
            else:
                folder = Path(options.keep or scratch) / case.name
                outcomes[run(case, programs, folder, options.cure)] += 1
    print(", ".join(f"{count} {outcome}" for outcome, count in outcomes.most_common()))
    return 1 if outcomes["wrong"] or outcomes["unexplained"] else 0


if __name__ == "__main__":
    sys.exit(main())
