"""How much sooner later turns start with `ttft proxy --mend`, on real llama-server and Ollama.

    python -m benchmarks.mends [--only CASE] [--server NAME] [--unmended-turns N]

Two servers with one slot each hold the same conversation, and take turns: one is asked directly,
and one through the proxy. The vendors' own clients time the first tokens.
"""

import argparse
import re
import socket
import statistics
import tempfile
import threading
import time
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

from benchmarks import servers
from benchmarks.cut_model import with_fewer_layers
from benchmarks.mends_cases import CASES, go_template, jinja_template
from benchmarks.real_faults_apps import OllamaChat, OpenAiChat
from tests.support.processes import proxied

_CONTEXT_TOKENS = 8192
_POST = re.compile(rb"POST [^\r]*\r\n.*?\r\n\r\n([^\r]*})", re.DOTALL)


def started(server, case, options, folder):
    if server == "ollama":
        return servers.ollama(
            options.gguf,
            threads=options.threads,
            template=go_template(case.drops_thinking),
            OLLAMA_NUM_PARALLEL="1",
            OLLAMA_CONTEXT_LENGTH=str(_CONTEXT_TOKENS),
        )
    template = folder / "template.jinja"
    template.write_text(jinja_template(case.drops_thinking))
    # Its cache in RAM would bring back what a side request evicts.
    flags = f"-np 1 --cache-ram 0 -c {_CONTEXT_TOKENS} --ignore-eos --chat-template-file {template}"
    return servers.llama_server(options.gguf, flags, options.threads)


@contextmanager
def tapped(url, heard):
    """Yields a URL that leads to the server, and adds all that is sent there to `heard`."""

    def copy(source, sink, kept):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with suppress(OSError), source:
            while data := source.recv(1 << 20):
                kept += data
                sink.sendall(data)
            sink.shutdown(socket.SHUT_RDWR)

    def accept():
        with suppress(OSError):
            while True:
                client, _ = listener.accept()
                server = socket.create_connection(("127.0.0.1", urlsplit(url).port))
                heard.append(sent := bytearray())
                for ends in ((client, server, sent), (server, client, bytearray())):
                    threading.Thread(target=copy, args=ends, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"


def take_turns(case, direct, mended, options):
    """Fewer direct turns are spread over the run, so that both meet the same drift in speed."""
    direct_turns, mended_turns = case.converse(direct), case.converse(mended)
    share = (options.unmended_turns or options.turns) / options.turns
    for turn in range(1, options.turns + 1):
        is_due = int(turn * share) > int((turn - 1) * share)
        if is_due and turn % 2:
            next(direct_turns)
        next(mended_turns)
        if turn < options.turns:
            time.sleep(case.pause_s if options.pause is None else options.pause)
        if is_due and not turn % 2:
            next(direct_turns)


def run(name, server, options, folder):
    case, records = CASES[name], folder / f"{name}-{server}.jsonl"
    records.unlink(missing_ok=True)
    heard_direct, heard_mended = [], []
    with ExitStack() as stack:
        direct_url = stack.enter_context(started(server, case, options, folder))
        upstream = stack.enter_context(started(server, case, options, folder))
        direct_url = stack.enter_context(tapped(direct_url, heard_direct))
        upstream = stack.enter_context(tapped(upstream, heard_mended))
        proxy = stack.enter_context(proxied(upstream, "--mend", "--quiet", "--out", records))
        client = OllamaChat if server == "ollama" else OpenAiChat
        direct, mended = client(direct_url, {}), client(proxy.url, {})
        try:
            take_turns(case, direct, mended, options)
        finally:  # The turns that were taken before a Ctrl-C are worth having.
            if min(len(direct.waits_ms), len(mended.waits_ms)) > 1:
                print_waits(f"{name} on {server}", case, direct, mended)
                print_traffic(heard_direct, heard_mended)


def print_waits(title, case, direct, mended):
    direct_ms = statistics.median(direct.waits_ms[1:])
    mended_ms = statistics.median(mended.waits_ms[1:])
    print(
        f"{title}: {direct_ms:,.0f} ms without, {mended_ms:,.0f} ms with: "
        f"{direct_ms / mended_ms:.2f} times sooner (target {case.target_ratio:g})"
    )
    for label, chat in (("without", direct), ("with", mended)):
        print(f"  turns {label}, ms:", *(f"{wait_ms:.0f}" for wait_ms in chat.waits_ms))


def print_traffic(heard_direct, heard_mended):
    asked, sent_on = _bodies(heard_direct), _bodies(heard_mended)
    print(
        f"  bodies that both servers got to the byte: {(asked & sent_on).total()} "
        f"of {asked.total()} without, and of {sent_on.total()} with",
        flush=True,
    )


def _bodies(heard):
    return Counter(body for sent in heard for body in _POST.findall(bytes(sent)))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", action="append", choices=CASES, metavar="CASE")
    parser.add_argument("--server", choices=["llama-server", "ollama"])
    parser.add_argument("--turns", type=int, default=8)
    parser.add_argument("--unmended-turns", type=int, help="only the first so many; default: all")
    parser.add_argument("--pause", type=float, metavar="SECONDS", help="default: the case's own")
    parser.add_argument("--threads", default=servers.THREADS)
    parser.add_argument("--gguf", help="default: the demo model")
    parser.add_argument("--layers", type=int, help="keep only so many of the model's layers")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the proxy's records here")
    options = parser.parse_args()
    options.gguf = options.gguf or servers.demo_gguf()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(options.keep or scratch).absolute()
        folder.mkdir(parents=True, exist_ok=True)
        if options.layers:
            options.gguf = with_fewer_layers(options.gguf, options.layers, f"{scratch}/cut.gguf")
        for name in options.only or CASES:
            for server in CASES[name].servers:
                if options.server in (None, server):
                    run(name, server, options, folder)


if __name__ == "__main__":
    main()
