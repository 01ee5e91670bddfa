"""Run the engine and the application, send it some conversations, and diagnose and lint them.

python -m examples.rag_chat                # or: make example
python -m examples.rag_chat --mode tuned
python -m examples.rag_chat --serve        # chat in a browser instead; Ctrl-C diagnoses that
"""

import argparse
import contextlib
import json
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import uvicorn
from fastapi import FastAPI

import ttft
from examples.rag_chat.app import create_app
from examples.rag_chat.prompts import MODES
from examples.rag_chat.questions import QUESTIONS
from ttft.engine.process import engine_process

USERS = 4


@contextlib.contextmanager
def serving(app: FastAPI) -> Iterator[str]:
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


def converse(url: str, questions: list[str], think_s: float = 0.0) -> None:
    history: list[dict[str, str]] = []
    for question in questions:
        body = json.dumps({"question": question, "history": history}).encode()
        request = urllib.request.Request(f"{url}/chat", body, {"Content-Type": "application/json"})
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
            events = [
                block.partition("\ndata: ") for block in response.read().decode().split("\n\n")
            ]
        answer = "".join(json.loads(data) for name, _, data in events if name == "event: token")
        history += [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        time.sleep(think_s)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--serve", action="store_true", help="Keep the chat page open.")
    parser.add_argument("--mode", choices=MODES, default="naive", help="Default: naive.")
    arguments = parser.parse_args()
    records = Path("ttft-runs") / time.strftime("rag-%Y%m%d-%H%M%S.jsonl")
    ttft.configure(records, keep_prompts=True)  # For the lint.
    print("Starting the engine.", flush=True)
    with engine_process() as engine_url, serving(create_app(engine_url, arguments.mode)) as url:
        print(f"The chat page is at {url}/", flush=True)
        if arguments.serve:
            with contextlib.suppress(KeyboardInterrupt):
                threading.Event().wait()
        else:
            print(
                f"{USERS} users now ask {len(QUESTIONS)} questions: about a minute on 2 cores.",
                flush=True,
            )
            with ThreadPoolExecutor(USERS) as pool:
                list(pool.map(lambda n: converse(url, [*QUESTIONS][n::USERS], 1 + n), range(USERS)))
    ttft.flush()
    if not records.exists():
        return 0
    command, page = [sys.executable, "-m", "ttft"], records.with_suffix(".html")
    diagnosed = subprocess.call([*command, "diagnose", records, "--html", page])
    linted = diagnosed or subprocess.call([*command, "lint", records])
    print("\nThe engine has stopped. For the commands above, start `ttft serve` and give its URL.")
    return linted


if __name__ == "__main__":
    sys.exit(main())
