import asyncio
import contextlib
import contextvars
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

import ttft
from ttft.inputs.records import read_run
from ttft.record.critical_path import Span, charge
from ttft.record.record import MARKS


def names(record):
    return sorted(stage.name for stage in record.stages)


def charges(spans, until_ms):
    stages, free_ms = charge(spans, until_ms, 999)
    return {stage.name: stage.charged_ms for stage in stages} | {"": free_ms}


def test_overlapping_stages_are_charged_by_the_critical_path():
    sources = [Span("wiki", 20, 120), Span("mail", 20, 290), Span("late", 20, 900)]
    spans = [Span("policy", 0, 100), Span("retrieval", 10, 300, children=sources), Span("log", 0)]
    spans.append(Span("generation", 320, 800, holds_call=True))
    assert charges(spans, 350) == {
        "policy": 10,
        "retrieval": 20,
        "log": 0,
        "generation": 30,
        "": 20,
        "retrieval/wiki": 0,
        "retrieval/mail": 270,
        "retrieval/late": 0,
    }
    assert next(s for s in charge(spans, 350, 999)[0] if s.name == "retrieval").shadowed_ms == 90


def spans_of(children):
    times = st.integers(0, 100)
    return st.lists(
        st.builds(
            lambda name, start, length, holds, inner: Span(
                name, start, start + length, holds, inner
            ),
            *(st.sampled_from(["a", "search"]), times, times, st.booleans(), children),
        ),
        max_size=4,
    )


@given(st.recursive(st.just([]), spans_of, max_leaves=12), st.integers(0, 150))
def test_charges_always_sum_to_the_wait(spans, until_ms):
    stages, free_ms = charge(spans, until_ms, 999)
    assert sum(stage.charged_ms for stage in stages) + free_ms == until_ms
    assert free_ms >= 0 and all(stage.charged_ms >= 0 for stage in stages)


def test_marks_and_dimensions_reach_the_record(recorded):
    with ttft.trace(model="m", region="eu", tools=["web"], tenant=7):
        with ttft.stage("retrieval"):
            time.sleep(0.02)
        ttft.annotate(retrieved_tokens=900, request_type="chat", input_tokens="many")
        for name in MARKS[3:]:
            time.sleep(0.005)
            ttft.mark(name)
    (record,) = recorded()
    moments = [getattr(record.marks, name) for name in MARKS]
    assert moments == sorted(moments) and record.stages[0].charged_ms >= 20
    phases_ms = (record.application_ms, record.network_ms, record.server.queue_ms)
    assert record.stages[0].charged_ms + sum(phases_ms) + record.server.prefill_ms == pytest.approx(
        record.ttft_ms, abs=0.01
    )
    assert (record.model, record.region, record.tools, record.tags) == (
        "m",
        "eu",
        ["web"],
        {"tenant": "7"},
    )
    assert (record.retrieved_tokens, record.request_type, record.input_tokens) == (
        900,
        "chat",
        None,
    )


def test_tasks_and_threads_keep_to_their_own_trace(recorded):
    @ttft.stage("thread")
    def in_thread():
        return threading.current_thread()

    async def source(name):
        async with ttft.stage(name):
            await asyncio.sleep(0.001)
            await asyncio.to_thread(in_thread)

    @ttft.trace()
    async def handle(number, pool):
        ttft.annotate(id=number)
        await asyncio.gather(source(f"a{number}"), source(f"b{number}"))
        assert pool.submit(ttft.carry(in_thread)).result() is pool.submit(in_thread).result()

    async def main():
        with ThreadPoolExecutor(1) as pool:
            await asyncio.gather(*(handle(number, pool) for number in range(20)))

    asyncio.run(main())
    records = recorded()
    assert len(records) == 20
    for record in records:
        own = [f"{letter}{record.id}{inner}" for letter in "ab" for inner in ("", "/thread")]
        assert names(record) == [*own, "thread"]


def steps(name):
    for number in range(2):
        with ttft.stage(f"{name}{number}"):
            yield number
    return "done"


def with_block(name):
    with ttft.trace():
        return (yield from steps(name))


@pytest.mark.parametrize("generator", [with_block, ttft.trace()(steps)])
@pytest.mark.parametrize("resume", [next, lambda it: contextvars.copy_context().run(next, it)])
def test_interleaved_generators_neither_leak_nor_lose_their_trace(recorded, generator, resume):
    first, second = generator("a"), generator("b")
    with ttft.trace():
        for each in (first, second, first, second):
            resume(each)
            with ttft.stage("consumer"):
                pass
    with pytest.raises(StopIteration, match="done"):
        resume(first)
    second.close()
    assert list(map(names, recorded())) == [["consumer"] * 4, ["a0", "a1"], ["b0", "b1"]]


def test_an_async_generator_keeps_its_trace_and_lends_it_to_its_tasks(recorded):
    @contextlib.asynccontextmanager
    async def outer():
        with ttft.stage("outer"):
            yield

    @ttft.stage("task")
    async def task():
        pass

    @ttft.trace()
    async def echo():
        async with outer():
            await asyncio.create_task(task())
            yield (yield "ready")

    async def main():
        one, two = echo(), echo()
        assert [await anext(one), await anext(two), await one.asend("hi")] == [
            "ready",
            "ready",
            "hi",
        ]
        await task()
        await one.aclose()
        with pytest.raises(KeyError):
            await two.athrow(KeyError("a secret"))

    asyncio.run(main())
    closed, failed = recorded()
    assert names(closed) == names(failed) == ["outer", "outer/task"]
    assert closed.hung_up and failed.failure.message == "It raised KeyError."


def test_a_full_disk_or_a_failing_exporter_only_counts_drops(recorded, tmp_path, caplog):
    class Broken:
        def get_tracer(self, *_, **__):
            return None

    (tmp_path / "file").touch()
    before = ttft.dropped_records()
    ttft.configure(tmp_path / "file/traces.jsonl", otel=Broken())
    for _ in range(5):
        with ttft.trace():
            pass
    ttft.flush()
    assert ttft.dropped_records() - before == 10 and len(caplog.records) == 2


def test_processes_share_a_file_and_write_it_as_they_exit(tmp_path):
    program = """
import multiprocessing, os, sys, ttft
def work():
    for _ in range(300):
        with ttft.trace(padding="x" * 200), ttft.stage("a"):
            pass
work()
assert not {"numpy", "asyncio", "httpx", "typer"} & set(sys.modules)
workers = [multiprocessing.get_context("fork").Process(target=work) for _ in range(3)]
[worker.start() for worker in workers], [worker.join() for worker in workers]
"""
    (path := tmp_path / "traces.jsonl").write_text('{"type":"request","vers')
    subprocess.run(
        [sys.executable, "-c", program], env=os.environ | {"TTFT_RECORDS": str(path)}, check=True
    )
    run = read_run(path)
    assert len({record.id for record in run.records}) == len(run.records) == 1200
    assert len(run.warnings) == 1


def test_the_public_names_are_these():
    assert all(callable(getattr(ttft, name)) for name in ttft.__all__)
    assert {"trace", "stage", "instrument", "TraceMiddleware", "configure"} <= set(ttft.__all__)
