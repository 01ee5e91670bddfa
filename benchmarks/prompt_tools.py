"""The lint on 100,000 requests, beside parsing them; a budget's cut, beside tokenising it all.

python -m benchmarks.prompt_tools [lint budget]
"""

import json
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import ttft
from benchmarks.diagnose_scale import timed
from tests.support.bodies import chat, conversations, prose
from tests.support.processes import TTFT
from ttft.engine.settings import DEMO_MODEL

REQUESTS = 100_000


def lint():
    draw = random.Random(0)
    system, passages = prose(draw, 3600), [prose(draw, 550) for _ in range(2000)]
    workloads = {
        "conversations that grow": lambda: (
            body
            for _ in range(REQUESTS // 500)
            for body in conversations(draw, prose(draw, 5500), 50, 10)
        ),
        "a timestamp and passages first": lambda: (
            chat(
                "\n\n".join(
                    [f"Now: 10:{n % 60:02}:{n % 59:02}.{n}", *draw.sample(passages, 8), system]
                ),
                f"Why {n}?",
            )
            for n in range(REQUESTS)
        ),
    }
    for name, bodies in workloads.items():
        with tempfile.NamedTemporaryFile("w") as file:
            file.writelines(json.dumps(body) + "\n" for body in bodies())
            file.flush()
            took_s, memory_mb, output = timed([*TTFT, "lint", file.name, "--json"])
            parse_s = timed(
                [
                    sys.executable,
                    "-c",
                    f"import json\nfor line in open({file.name!r}): json.loads(line)",
                ]
            )[0]
        result = json.loads(output)
        print(
            f"{name}: {result['requests']:,} of {result['mean_tokens']:,} tokens, {took_s:.0f} s "
            f"({took_s / parse_s:.0f} times parsing), {memory_mb:.0f} MB, "
            f"{[f['why'] for f in result['findings']]}",
            flush=True,
        )


def budget():
    draw, tokenizer = (
        random.Random(0),
        Tokenizer.from_file(hf_hub_download(DEMO_MODEL, "tokenizer.json")),
    )
    template = json.loads(Path(hf_hub_download(DEMO_MODEL, "tokenizer_config.json")).read_text())[
        "chat_template"
    ]
    tools = [
        {"name": f"t{n}", "description": prose(draw, 500), "input_schema": {}} for n in range(12)
    ]
    instructions, compiled = prose(draw, 8000), tokenizer.compile()
    prompts = ttft.PromptBudget(
        instructions,
        max_tokens=8500,
        tools=tools,
        tokenizer=tokenizer,
        chat_template=template,
        summarize=lambda *_: "Earlier.",
    )
    history = [
        {"role": ("user", "assistant")[n % 2], "content": prose(draw, 1000)} for n in range(120)
    ]
    cut_ms, whole_ms = [], []
    for turn in range(20):  # Each has a new turn, question and evidence.
        turns, evidence = history[: 56 + 2 * turn], [prose(draw, 1400) for _ in range(40)]
        text = "\n".join(
            [instructions, json.dumps(tools), *(m["content"] for m in turns), *evidence]
        )
        started_s = time.perf_counter()
        prompt = prompts.build(prose(draw, 100), history=turns, evidence=evidence)
        between_s = time.perf_counter()
        tokens = len(compiled.encode(text).ids)
        cut_ms.append(1000 * (between_s - started_s))
        whole_ms.append(1000 * (time.perf_counter() - between_s))
    print(
        f"{tokens:,} tokens to {prompt.tokens:,}: first {cut_ms[0]:.1f} ms, then median "
        f"{statistics.median(cut_ms[1:]):.1f}, worst {max(cut_ms[1:]):.1f}; "
        f"tokenising all takes {statistics.median(whole_ms):.1f}"
    )


if __name__ == "__main__":
    for part_name in sys.argv[1:] or ("lint", "budget"):
        {"lint": lint, "budget": budget}[part_name]()
