"""Searching several sources at once, under one deadline."""

import asyncio
import contextlib
import logging
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from numbers import Real
from typing import Any, Literal, NamedTuple

from ttft.sdk import scopes
from ttft.sdk.budget import Prompt
from ttft.sdk.evidence import Evidence, as_evidence
from ttft.sdk.result_cache import ResultCache
from ttft.sdk.running import background_loop, call
from ttft.sdk.tracing import stage

_MAX_THREADS = 256  # For each sync function.
_AHEAD_TIMEOUT_S = 120
_RERANK_DECAY = 0.9  # Of its expected time when it is skipped, so that it is tried again.
_State = Literal["started", "done", "late", "failed"]


@dataclass(frozen=True, slots=True)
class Source:
    """`search(query, scope)`, sync or async, returns texts, best first, or `Evidence`."""

    name: str
    search: Callable[[str, Any], Any]
    _: KW_ONLY
    required: bool = True
    label: str | None = None  # For the interface. By default, "Searching" and the name.


class Progress(NamedTuple):
    source: str
    state: _State
    label: str


@dataclass(slots=True, kw_only=True)
class Retrieved:
    evidence: list[Evidence] = field(default_factory=list)  # Best first.
    late: list[str] = field(default_factory=list)
    failed: dict[str, BaseException] = field(default_factory=dict)
    is_reranked: bool = False
    ahead_tokens: int = 0  # Sent ahead, and so billed twice where an API bills.


class RetrievalError(Exception):
    """A required source was late or failed, so an answer would not be grounded."""

    def __init__(self, source: str, what: str) -> None:
        super().__init__(f"The required source {source!r} {what}.")
        self.source = source


class Retriever:
    """`rerank(query, evidence)` returns a score for each passage, or the passages in a new order.

    `send_ahead` is the model client's `create`, and gets the `prefix` given to `retrieve`.
    """

    def __init__(
        self,
        sources: Sequence[Source],
        *,
        deadline_ms: float,
        rerank: Callable[[str, list[Evidence]], Any] | None = None,
        cache_s: float = 0.0,
        send_ahead: Callable[..., Any] | None = None,
    ) -> None:
        if len({source.name for source in sources}) < max(len(sources), 1) or not deadline_ms > 0:
            raise ValueError("Give sources with distinct names, and a deadline_ms above 0.")
        self._sources = tuple(sources)
        self._deadline_ms = deadline_ms
        self._rerank = rerank
        self._send_ahead = send_ahead
        self._cache: ResultCache[list[Evidence]] = ResultCache(cache_s)
        self._search_threads = {each.name: threading.Semaphore(_MAX_THREADS) for each in sources}
        self._rerank_threads = threading.Semaphore(_MAX_THREADS)
        self._send_threads = threading.Semaphore(_MAX_THREADS)
        self._rerank_s = 0.0  # What it is expected to take.
        self._sending: set[asyncio.Task[None]] = set()

    async def retrieve(
        self,
        query: str,
        *,
        scope: Hashable,
        on_progress: Callable[[Progress], object] | None = None,
        prefix: Prompt | None = None,
    ) -> Retrieved:
        """`scope` stands for what the caller may see: only calls with an equal one share results.

        Raises RetrievalError.
        """
        if scope is None or scope == "":
            raise ValueError("scope must say whose documents these are, if only 'public'.")
        deadline_s = time.monotonic() + self._deadline_ms / 1000
        result = Retrieved()

        def tell(name: str, state: _State, label: str | None) -> None:
            if on_progress:
                on_progress(Progress(name, state, label or f"Searching {name}"))

        with stage("retrieval"):
            if prefix and self._send_ahead:
                self._sending.add(task := asyncio.create_task(self._send(self._send_ahead, prefix)))
                task.add_done_callback(self._sending.discard)
                result.ahead_tokens = prefix.tokens
            await self._gather(query, scope, deadline_s, result, tell)
            result.evidence.sort(key=lambda each: -each.score)
            if self._rerank and len(result.evidence) > 1:
                await self._try_rerank(self._rerank, query, deadline_s, result, tell)
        return result

    def retrieve_sync(
        self,
        query: str,
        *,
        scope: Hashable,
        on_progress: Callable[[Progress], object] | None = None,
        prefix: Prompt | None = None,
    ) -> Retrieved:
        """The same, for code that is not async. `on_progress` is called on another thread."""
        current = scopes.current()

        async def in_this_trace() -> Retrieved:
            scopes.innermost.set(current)
            return await self.retrieve(query, scope=scope, on_progress=on_progress, prefix=prefix)

        return asyncio.run_coroutine_threadsafe(in_this_trace(), background_loop()).result()

    async def _gather(
        self,
        query: str,
        scope: Hashable,
        deadline_s: float,
        result: Retrieved,
        tell: Callable[..., None],
    ) -> None:
        tasks = {
            asyncio.create_task(self._search(each, query, scope)): each for each in self._sources
        }
        pending = set(tasks)
        found: dict[str, list[Evidence]] = {}
        try:
            for source in self._sources:
                tell(source.name, "started", source.label)
            while pending:
                done, pending = await asyncio.wait(
                    pending,
                    timeout=max(deadline_s - time.monotonic(), 0),
                    return_when="FIRST_COMPLETED",
                )
                if not done:
                    break
                for task, source in ((task, tasks[task]) for task in tasks if task in done):
                    if (error := task.exception()) is None:
                        found[source.name] = task.result()
                    tell(source.name, "failed" if error else "done", source.label)
                    if error and source.required:
                        raise RetrievalError(
                            source.name, f"failed ({type(error).__name__})"
                        ) from error
                    if error:
                        result.failed[source.name] = error
        finally:
            for task in tasks:
                task.cancel()
                task.add_done_callback(lambda ended: ended.cancelled() or ended.exception())
        for source in (tasks[task] for task in tasks if task in pending):
            tell(source.name, "late", source.label)
            if source.required:
                raise RetrievalError(source.name, f"did not answer within {self._deadline_ms:g} ms")
            result.late.append(source.name)
        result.evidence = [each for source in self._sources for each in found.get(source.name, ())]

    async def _search(self, source: Source, query: str, scope: Hashable) -> list[Evidence]:
        async def fetch() -> list[Evidence]:
            items = await call(source.search, self._search_threads[source.name], query, scope)
            return as_evidence([items] if isinstance(items, str) else items, source.name)

        with stage(source.name):
            # With its type, as 1, 1.0 and True are equal keys.
            return await self._cache.get((source.name, type(scope), scope, query), fetch)

    async def _try_rerank(
        self,
        rerank: Callable[..., Any],
        query: str,
        deadline_s: float,
        result: Retrieved,
        tell: Callable[..., None],
    ) -> None:
        started_s = time.monotonic()
        label = "Ranking the results"
        if started_s + self._rerank_s >= deadline_s:
            self._rerank_s *= _RERANK_DECAY
            return
        tell("rerank", "started", label)
        state: _State = "done"
        try:
            with stage("rerank"):
                async with asyncio.timeout(deadline_s - started_s):
                    ranked = await call(rerank, self._rerank_threads, query, result.evidence[:])
            result.evidence = _reranked(result.evidence, list(ranked))
            result.is_reranked = True
        except TimeoutError:
            state = "late"
            result.late.append("rerank")
        except Exception as error:
            state = "failed"
            result.failed["rerank"] = error
        self._rerank_s = (time.monotonic() - started_s) * (2 if state == "late" else 1)
        tell("rerank", state, label)

    async def _send(self, send: Callable[..., Any], prefix: Prompt) -> None:
        try:
            with stage("send ahead"), contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_AHEAD_TIMEOUT_S):
                    await call(send, self._send_threads, **prefix.request)
        except Exception as error:  # It was only a head start.
            logging.getLogger("ttft").warning("Sending ahead failed: %s", type(error).__name__)


def _reranked(evidence: list[Evidence], ranked: list[Any]) -> list[Evidence]:
    if ranked and all(isinstance(score, Real) for score in ranked):
        scored = (replace(e, score=float(score)) for e, score in zip(evidence, ranked, strict=True))
        return sorted(scored, key=lambda each: -each.score)
    passages = as_evidence(ranked)
    if passages == sorted(passages, key=lambda each: -each.score):
        return passages
    # A budget takes passages by score, so the scores must tell the new order.
    return [replace(each, score=1 / rank) for rank, each in enumerate(passages, 1)]
