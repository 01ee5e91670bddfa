"""What tracing adds to a request and to a chunk, beside OpenTelemetry's SDK timing the same stages.

    python -m benchmarks.tracing_cost

The transport answers from memory, so that only the added work is timed.
"""

import json
import subprocess
import sys
import tempfile
import time

import httpx
from opentelemetry.sdk.trace import TracerProvider

import ttft
from ttft.workload.text import WORDS

BODY = json.dumps(
    {"messages": [{"content": "word " * 2000}], "model": "m", "stream": True}
).encode()
REQUEST = httpx.Request("POST", "http://localhost/v1/chat/completions", content=BODY)
STAGES = ("policy", "retrieval", "prompt")


class Canned(httpx.BaseTransport, httpx.SyncByteStream):
    def __init__(self, count, is_padded=False):
        def event(number):
            choice = {
                "index": 0,
                "delta": {"content": f" {WORDS[number % len(WORDS)]}"},
                "finish_reason": None,
            }
            fields = {
                "id": "chatcmpl-1",
                "object": "chat.completion.chunk",
                "created": 1,
                "model": "m",
            }
            padding = {"obfuscation": WORDS[number % 99]} if is_padded else {}  # As OpenAI adds.
            return b"data: %b\n\n" % json.dumps({**fields, "choices": [choice], **padding}).encode()

        self.chunks = [*map(event, range(count))]

    def handle_request(self, request):
        return httpx.Response(200, stream=self)

    def __iter__(self):
        yield from self.chunks


def call(transport):
    stream = transport.handle_request(REQUEST).stream
    for _ in stream:
        pass
    stream.close()


def traced(transport=None):
    with ttft.trace(request_type="chat"):
        for name in STAGES:
            with ttft.stage(name):
                pass
        if transport:
            call(transport)


def spans(tracer):
    with tracer.start_as_current_span("request"):
        for name in (*STAGES, "chat"):
            with tracer.start_as_current_span(name):
                pass


def microseconds(work, count=1000):
    """CPU time on the request's own thread, and on all. The least of several rounds."""
    rounds = []
    for _ in range(7):
        own_s, all_s = time.thread_time(), time.process_time()
        for _ in range(count):
            work()
        own_s = time.thread_time() - own_s
        ttft.flush()
        rounds.append((own_s, time.process_time() - all_s))
    return [1e6 * min(seconds) / count for seconds in zip(*rounds, strict=True)]


def import_ms(statement):
    code = f"import time; s = time.perf_counter(); {statement}; print(time.perf_counter() - s)"
    return 1000 * min(
        float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(7)
    )


def main():
    with tempfile.TemporaryDirectory() as folder:
        ttft.configure(f"{folder}/traces.jsonl")
        tracer, empty = TracerProvider().get_tracer("peer"), Canned(0)
        instrumented, bare_us = ttft.instrument(empty), microseconds(lambda: call(empty))[0]
        for name, work, less_us in (
            ("a trace of three stages", traced, 0),
            ("the same with a model call", lambda: traced(instrumented), bare_us),
            ("OpenTelemetry's five spans, unexported", lambda: spans(tracer), 0),
        ):
            own_us, all_us = (us - less_us for us in microseconds(work))
            print(f"{name}: {own_us:.0f} µs on the request's path, {all_us:.0f} µs in all")
        for is_padded in (False, True):
            plain = Canned(2000, is_padded)
            before_us, after_us = (
                microseconds(lambda each=each: call(each), 5)[1]
                for each in (plain, ttft.instrument(plain))
            )
            print(
                f"a chunk{', padded at random' * is_padded}: {(after_us - before_us) / 2000:.1f} µs"
            )
        assert not ttft.dropped_records()
    for statement in ("import ttft", "from ttft import *", "import opentelemetry.sdk.trace"):
        print(f"{statement}: {import_ms(statement):.1f} ms")


if __name__ == "__main__":
    main()
