"""A 20-turn conversation with the example application, naive and tuned, on both servers.

    python -m benchmarks.rag_conversation [ttft llama]

Then the lint's prediction is checked: the naive run's own requests are sent again, in turn as they
were and with the prefix mended, so that the machine's drift cancels.
"""

import re
import statistics
import sys

import openai

import ttft
from benchmarks import servers
from examples.rag_chat.__main__ import converse, serving
from examples.rag_chat.app import create_app
from examples.rag_chat.prompts import INSTRUCTIONS
from examples.rag_chat.questions import QUESTIONS
from tests.support.processes import ttft_json
from ttft.cli.output import default_path
from ttft.inputs.records import read_run

SERVERS = {"ttft": servers.ttft_serve, "llama": servers.llama_server}


def recorded(path, send):
    ttft.configure(path, keep_prompts=True)
    send()
    ttft.flush()
    return read_run(path).records


def chat(url, mode):
    with serving(create_app(f"{url}/v1", mode)) as app_url:
        converse(app_url, list(QUESTIONS))


def as_they_were_and_mended(url, records):
    with ttft.instrument(openai.OpenAI(base_url=f"{url}/v1", api_key="none")) as client:
        for record in records:
            system, *history, asked = record.body["messages"]
            uncached = {**system, "content": f"Again. {system['content']}"}
            changing = "".join(system["content"].split(INSTRUCTIONS))
            stable = {**system, "content": INSTRUCTIONS}
            last = {**asked, "content": f"{changing}\n\n{asked['content']}"}
            for messages in ([uncached, *history, asked], [stable, *history, last]):
                body = record.body | {"messages": messages, "max_tokens": 1}
                list(client.chat.completions.create(**body))


def answers_in_prompt(records):
    texts = (
        " ".join(m["content"] for m in r.body["messages"] if m["role"] != "assistant")
        for r in records
    )
    return sum(
        words in re.sub(r"\s+", " ", text)
        for words, text in zip(QUESTIONS.values(), texts, strict=True)
    )


def check_prediction(lint, before, after):
    before_ms, after_ms = (statistics.fmean(r.ttft_ms for r in run) for run in (before, after))
    predicted_ms, saved_ms = lint["prefix_gain_ms"], before_ms - after_ms
    cached_share = sum(r.cached_tokens for r in after) / sum(r.input_tokens for r in after)
    print(
        f"  mending the prefix: predicted {predicted_ms:.0f} of {lint['prefill_ms']:.0f} ms, saved "
        f"{saved_ms:.0f} of {before_ms:.0f} ({predicted_ms / saved_ms - 1:+.0%}); predicted "
        f"{lint['cacheable_share']:.0%} cached, got {cached_share:.0%}"
    )


def run(name, folder):
    with SERVERS[name](servers.demo_gguf()) as url:
        ttft_json("doctor", url, "--out", folder)
        runs = {
            mode: recorded(folder / mode, lambda mode=mode: chat(url, mode))
            for mode in ("naive", "tuned")
        }
        again = recorded(folder / "again", lambda: as_they_were_and_mended(url, runs["naive"]))
    p50_ms = {mode: statistics.median(r.ttft_ms for r in records) for mode, records in runs.items()}
    for mode, records in runs.items():
        lint = ttft_json("lint", folder / mode, "--profile", folder, "--max-tokens", 1100)
        print(
            f"{name}, {mode}: p50 {p50_ms[mode]:.0f} ms, {lint['mean_tokens']} tokens, "
            "the answer in "
            f"{answers_in_prompt(records)} prompts, lint: "
            f"{[(f['why'], f['gain_ms']) for f in lint['findings']]}"
        )
        if mode == "naive":
            check_prediction(lint, again[::2], again[1::2])
    print(f"{name}: tuned is {p50_ms['naive'] / p50_ms['tuned']:.1f} times as quick", flush=True)


if __name__ == "__main__":
    for server_name in sys.argv[1:] or SERVERS:
        run(server_name, default_path(f"rag-{server_name}"))
