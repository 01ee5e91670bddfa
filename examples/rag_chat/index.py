"""A BM25 index over the manual."""

import re
from pathlib import Path

import bm25s

import ttft

MANUAL = Path(__file__).parents[2] / "docs"
_PASSAGE_WORDS = 45
_STOP_WORDS = {
    *bm25s.stopwords.STOPWORDS_EN,
    "how",
    "what",
    "when",
    "which",
    "who",
    "why",
    "do",
    "does",
}


def read_passages(folder: Path = MANUAL) -> list[ttft.Evidence]:
    """Sentences, list items and table rows, joined up to a size, each under its heading."""
    passages: list[ttft.Evidence] = []
    for path in sorted(folder.glob("*.md")):
        for section in re.split(r"^#+ ", path.read_text(encoding="utf-8"), flags=re.MULTILINE)[1:]:
            heading, _, body = section.partition("\n")
            groups: list[list[str]] = [[]]
            for piece in re.split(r"\n\n|\n(?=[-|])|(?<=\.)\s(?=[A-Z`])", body):
                if groups[-1] and len(groups[-1]) + len(piece.split()) > _PASSAGE_WORDS:
                    groups.append([])
                groups[-1] += piece.split()
            texts = (f"{heading}: {' '.join(words)}" for words in groups if words)
            passages += (ttft.Evidence(text, source=path.name) for text in texts)
    return passages


class Index:
    def __init__(self, passages: list[ttft.Evidence]) -> None:
        self._passages = passages
        self._bm25 = _indexed([passage.text for passage in passages])

    def search(self, question: str, count: int) -> list[ttft.Evidence]:
        scores = self._bm25.get_scores(_terms(question) or [""]).tolist()
        found = sorted(zip(scores, self._passages, strict=True), key=lambda pair: -pair[0])[:count]
        return [ttft.Evidence(each.text, score, each.source) for score, each in found if score > 0]


def _indexed(texts: list[str]) -> bm25s.BM25:
    index = bm25s.BM25()
    index.index(list(map(_terms, texts)), show_progress=False)
    return index


def _terms(text: str) -> list[str]:
    """Stemmed by the crudest means: the first five letters."""
    words = re.findall(r"[^\W_]+", text.lower())
    return [word.removesuffix("s")[:5] for word in words if word not in _STOP_WORDS]
