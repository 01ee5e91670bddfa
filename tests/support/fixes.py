"""Running `ttft fix` against the tunable server."""

import json
import random
import subprocess
from contextlib import contextmanager
from pathlib import Path

from tests.support.chats import chat_body, prose
from tests.support.processes import ttft

LONE = ("--input-tokens", 400, "--shared-tokens", 0)


@contextmanager
def running(program, *flags):
    with subprocess.Popen([program, *flags], stdout=subprocess.PIPE, text=True) as process:
        try:
            yield f"127.0.0.1:{int(process.stdout.readline())}"
        finally:
            process.kill()


def conversation(has_clock=False, **fields):
    rng, history, bodies = random.Random(0), [], []
    rules = prose(rng, lines=60)
    for turn in range(8):
        history.append(("user", prose(rng, lines=1)))
        system = f"It is 10:{turn:02}.\n{rules}" if has_clock else rules
        bodies.append(chat_body("openai-chat", system, history) | fields)
        history.append(("assistant", "Yes."))
    return bodies


def saved(bodies):
    Path("traffic.jsonl").write_text("".join(json.dumps(each) + "\n" for each in bodies))
    return "traffic.jsonl"


def fixed(*arguments):
    done = ttft("fix", "--json", *arguments)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def kept(result):
    return [each["change"] for each in result["trials"] if each["kept"]]


def trial(result, change):
    return next(each for each in result["trials"] if each["change"] == change)
