import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import ttft


async def never(*_):
    await asyncio.Event().wait()


def broken(*_):
    raise OSError("down")


def quick(query, scope):
    return [f"{query} for {scope}", "second"]


def texts(result):
    return [each.text for each in result.evidence]


@pytest.fixture
def hanging():
    release = threading.Event()
    yield lambda *_: release.wait()
    release.set()


def test_sources_run_together_and_late_optional_ones_are_named(recorded, hanging):
    both_here = threading.Barrier(2)

    def wiki(query, scope):
        both_here.wait(5)
        return [ttft.Evidence("wiki", 0.7)]

    async def mail(query, scope):
        await asyncio.to_thread(both_here.wait, 5)
        return ["mail 1", "mail 2"]

    optional = {"thread": hanging, "task": never, "broken": broken}
    sources = [
        ttft.Source("wiki", wiki, label="Searching your workspace"),
        ttft.Source("mail", mail),
    ]
    sources += [ttft.Source(name, search, required=False) for name, search in optional.items()]
    with ttft.trace():
        events, retriever = [], ttft.Retriever(sources, deadline_ms=300)
        result = retriever.retrieve_sync("q", scope="ada", on_progress=events.append)
    assert [(e.text, e.source) for e in result.evidence] == [
        ("mail 1", "mail"),
        ("wiki", "wiki"),
        ("mail 2", "mail"),
    ]
    assert result.late == ["thread", "task"] and list(result.failed) == ["broken"]
    assert events[0] == ("wiki", "started", "Searching your workspace")
    states = {event.source: event.state for event in events}
    assert states == {
        "wiki": "done",
        "mail": "done",
        "thread": "late",
        "task": "late",
        "broken": "failed",
    }
    stages = recorded()[0].stages
    assert {"retrieval", "retrieval/wiki"} < {stage.name for stage in stages}
    assert sum(stage.charged_ms for stage in stages) >= 299


@pytest.mark.parametrize(
    ("search", "message"),
    [(never, "within 50 ms"), (broken, "OSError"), (lambda *_: [1], "TypeError")],
)
def test_a_required_source_that_is_late_or_fails_raises(search, message):
    retriever = ttft.Retriever(
        [ttft.Source("a", quick), ttft.Source("b", search)],
        deadline_ms=50 if search is never else 9000,
    )
    with pytest.raises(ttft.RetrievalError, match=f"'b'.*{message}"):
        asyncio.run(retriever.retrieve("q", scope="ada"))


def test_reranking_happens_only_if_time_remains():
    def ranked(rerank, *others):
        retriever = ttft.Retriever(
            [ttft.Source("a", quick), *others], deadline_ms=200, rerank=rerank
        )
        result = retriever.retrieve_sync("q", scope="ada")
        return texts(result)[0], result.is_reranked, result.late

    assert (
        ranked(lambda _, found: [0, 1])
        == ranked(lambda _, found: found[::-1])
        == ("second", True, [])
    )
    assert ranked(never) == ("q for ada", False, ["rerank"])
    assert ranked(broken) == ("q for ada", False, [])
    assert ranked(lambda *_: [0, 1], ttft.Source("b", never, required=False)) == (
        "q for ada",
        False,
        ["b"],
    )


def test_results_are_shared_within_a_scope_until_they_expire():
    calls, release = [], threading.Event()

    def search(query, scope):
        calls.append(scope)
        release.wait(5)
        return quick(query, scope)

    retriever = ttft.Retriever([ttft.Source("a", search)], deadline_ms=9000, cache_s=0.5)

    def first(scope):
        result = asyncio.run(retriever.retrieve("q", scope=scope))
        return result.evidence.pop(0).text

    scopes = ["ada", "bo", 1, True] * 3
    with ThreadPoolExecutor(len(scopes)) as pool:
        threading.Timer(0.2, release.set).start()
        assert list(pool.map(first, scopes)) == [f"q for {scope}" for scope in scopes]
    assert first("ada") == "q for ada" and len(calls) == 4
    time.sleep(0.55)
    assert first("ada") == "q for ada" and len(calls) == 5
    with pytest.raises(ValueError, match="scope"):
        first(None)


def test_one_callers_cancellation_spares_the_others_and_failures_are_not_kept():
    outcomes = iter([OSError(), ["found"]])

    async def search(query, scope):
        await asyncio.sleep(0.05)
        if isinstance(outcome := next(outcomes), Exception):
            raise outcome
        return outcome

    async def main():
        retriever = ttft.Retriever([ttft.Source("a", search)], deadline_ms=9000, cache_s=60)
        with pytest.raises(ttft.RetrievalError):
            await retriever.retrieve("q", scope="ada")
        leader, follower = (
            asyncio.create_task(retriever.retrieve("q", scope="ada")) for _ in range(2)
        )
        await asyncio.sleep(0.01)
        leader.cancel()
        return await follower

    assert texts(asyncio.run(main())) == ["found"]


def test_the_stable_part_goes_ahead_only_on_request(hanging):
    sent, has_sent = [], threading.Event()
    prefix = ttft.PromptBudget("Be brief.", max_tokens=99).prefix()

    def send(**request):
        sent.append(request)
        has_sent.set()
        hanging()

    sources = [ttft.Source("a", lambda *_: [f"overlapped: {has_sent.wait(0.3)}"])]
    off, on = (
        ttft.Retriever(sources, deadline_ms=9000, send_ahead=each).retrieve_sync(
            "q", scope="ada", prefix=prefix
        )
        for each in (None, send)
    )
    assert (texts(off), off.ahead_tokens) == (["overlapped: False"], 0)
    assert (texts(on), on.ahead_tokens) == (["overlapped: True"], prefix.tokens)
    assert sent == [prefix.request] and sent[0]["max_completion_tokens"] == 1
