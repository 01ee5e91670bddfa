"""A BM25 index over the manual."""

import re
from dataclasses import dataclass
from pathlib import Path

import bm25s

MANUAL = Path(__file__).parents[2] / "docs"
_PASSAGE_WORDS = 50


@dataclass(frozen=True)
class Passage:
    source: str
    text: str


def read_passages(folder: Path = MANUAL) -> list[Passage]:
    """Paragraphs, list items and table rows, joined up to a size, each under its heading."""
    passages: list[Passage] = []
    for path in sorted(folder.glob("*.md")):
        for section in re.split(r"^#+ ", path.read_text(encoding="utf-8"), flags=re.MULTILINE)[1:]:
            heading, _, body = section.partition("\n")
            groups: list[list[str]] = [[]]
            for piece in re.split(r"\n\n|\n(?=[-|])", body):
                if groups[-1] and len(groups[-1]) + len(piece.split()) > _PASSAGE_WORDS:
                    groups.append([])
                groups[-1] += piece.split()
            passages += (
                Passage(path.name, f"{heading}: {' '.join(words)}") for words in groups if words
            )
    return passages


class Index:
    def __init__(self, passages: list[Passage]) -> None:
        self._passages = passages
        self._bm25 = bm25s.BM25()
        self._bm25.index([_terms(passage.text) for passage in passages], show_progress=False)

    def search(self, question: str, count: int) -> list[tuple[float, Passage]]:
        scores = self._bm25.get_scores(_terms(question) or [""]).tolist()
        found = sorted(zip(scores, self._passages, strict=True), key=lambda pair: -pair[0])
        return [pair for pair in found[:count] if pair[0] > 0]


def _terms(text: str) -> list[str]:
    return [word.removesuffix("s") for word in re.findall(r"\w+", text.lower())]
