"""The same chat, prompted the usual way and the quick way."""

import asyncio
import functools
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import ttft
from examples.rag_chat.index import Index
from ttft.engine.settings import DEMO_MODEL

Messages = list[dict[str, str]]
OnProgress = Callable[[str], None]

INSTRUCTIONS = Path(__file__).with_name("instructions.txt").read_text(encoding="utf-8").strip()
PASSAGES = 8
CLOSE_TO_BEST = 0.75


class Naive:
    """A timestamp first, then the top passages, then the whole history: nothing can be cached."""

    def __init__(self, index: Index) -> None:
        self._index = index

    async def request(self, question: str, history: Messages, tell: OnProgress) -> dict[str, Any]:
        tell("Searching the manual")
        with ttft.stage("retrieval"):
            found = await asyncio.to_thread(self._index.search, question, PASSAGES)
        now = f"The time is {datetime.now(UTC):%Y-%m-%d %H:%M:%S.%f}."
        system = "\n\n".join([now, INSTRUCTIONS, *(passage.text for passage in found)])
        asked = {"role": "user", "content": question}
        return {"messages": [{"role": "system", "content": system}, *history, asked]}


class Tuned:
    """What repeats comes first, old turns are folded, and only the best of the passages go in."""

    def __init__(self, index: Index) -> None:
        manual = ttft.Source(
            "manual", lambda query, _: index.search(query, PASSAGES), label="Searching the manual"
        )
        self._retriever = ttft.Retriever([manual], deadline_ms=2000, cache_s=300)
        self._budget = ttft.PromptBudget(
            INSTRUCTIONS,
            max_tokens=1100,
            limits=ttft.Limits(summary=80, turns=600, evidence=320),
            tokenizer=_tokenizer(),
            summarize=_summarize,
        )

    async def request(self, question: str, history: Messages, tell: OnProgress) -> dict[str, Any]:
        found = await self._retriever.retrieve(
            question, scope="public", on_progress=lambda progress: tell(progress.label)
        )
        with ttft.stage("prompt"):
            # A clear winner goes in alone; a close call brings its rivals, as far as they fit.
            least = CLOSE_TO_BEST * max((each.score for each in found.evidence), default=0)
            evidence = [ttft.Evidence(e.text, e.score) for e in found.evidence if e.score >= least]
            return self._budget.build(question, history=history, evidence=evidence).request


MODES: dict[str, Callable[[Index], Naive | Tuned]] = {"naive": Naive, "tuned": Tuned}


@functools.cache
def _tokenizer() -> Tokenizer:
    return Tokenizer.from_file(hf_hub_download(DEMO_MODEL, "tokenizer.json"))


def _summarize(summary: str, messages: list[dict[str, Any]]) -> str:
    """A real application would ask a model. This one is too small to be worth asking."""
    questions = [message["content"] for message in messages if message["role"] == "user"]
    return f"The user has asked: {' '.join(questions[-4:])}"
