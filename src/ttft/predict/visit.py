"""One simulated request, and the made-up tokens that keep its prompt's structure."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field

from ttft.apis.segments import prompt_text
from ttft.record.record import FailureKind
from ttft.schedule.replica import Outline
from ttft.workload.turns import Turn

Runs = list[tuple[int, int]]  # A token, and how many times it stands. Equal tokens are equal text.

_BLOCK_CHARS = 128
_TEMPLATE_TOKEN = 1 << 62  # What a chat template puts first, in place of a system prompt.


@dataclass(eq=False, slots=True)
class Visit:
    runs: Runs
    output_tokens: int
    own_token: int  # Found in no other request. Its answer is made of it.
    due_s: float
    on_end: Callable[["Visit"], None]
    input_tokens: int = field(init=False)

    on_first_token: Callable[[], None] = lambda: None
    started_s: float | None = None
    first_s: float | None = None
    last_s: float = 0.0
    gaps_ms: list[float] = field(default_factory=list)
    cached_tokens: int = 0
    transfer_ms: float | None = None
    queue_depth: int = 0
    host: str = ""
    failure: FailureKind | None = None

    def __post_init__(self) -> None:
        self.input_tokens = sum(count for _, count in self.runs)

    def tokens(self) -> list[int]:
        tokens: list[int] = []
        for token, count in self.runs:
            tokens += [token] * count
        return tokens

    def outline(self) -> Outline:
        ends = itertools.accumulate(float(count) for _, count in self.runs)
        return Outline([token for token, _ in self.runs], list(ends))

    def emit(self, now_s: float) -> None:
        if self.first_s is None:
            self.first_s = now_s
            self.on_first_token()
        else:
            self.gaps_ms.append(round((now_s - self.last_s) * 1000, 2))
        self.last_s = now_s


def runs_of(turn: Turn, lap: int, fresh_token: int, template_tokens: int) -> Runs:
    """Of the turn's own part. Each pass through a file of prompts starts afresh, as in `bench`."""
    text = prompt_text(turn.body) if turn.body else turn.system + (turn.text or "")
    left = max(turn.input_tokens, 1)
    runs = []
    if text:
        per_char = left / len(text)
        for start in range(0, len(text), _BLOCK_CHARS):
            end = min(start + _BLOCK_CHARS, len(text))
            runs.append(
                (hash((lap, text[start:end])), round(end * per_char) - round(start * per_char))
            )
        return [run for run in runs if run[1]]
    for key, tokens in turn.blocks or [(_TEMPLATE_TOKEN, min(template_tokens, left - 1))]:
        runs.append((key, count := min(tokens, left)))
        left -= count
    return [run for run in (*runs, (fresh_token, left)) if run[1]]
