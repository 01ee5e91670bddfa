"""One reason for one request's wait, and the words for the requests that it names."""

from dataclasses import dataclass

from ttft.diagnose.turns.requests import ListedRequest
from ttft.diagnose.turns.turn import RequestKind
from ttft.units import counted

_ID_CHARACTERS = 40


@dataclass(slots=True)
class Reason:
    cause: str | None  # None for a wait that is as due, but would puzzle without a word.
    why: str
    cost_ms: float = 0.0
    where: str | None = None
    waited_for: str | None = None
    evicted_by: str | None = None


def described(other: ListedRequest, beside: ListedRequest) -> str:
    """Such as "a side request (600 tokens, no tools)"."""
    notes = []
    if other.turn.input_tokens is not None:
        notes.append(counted(other.turn.input_tokens, "token"))
    if other.turn.kind is RequestKind.SIDE and beside.has_tools and not other.has_tools:
        notes.append("no tools")
    name = other.turn.name
    if other.turn.turn is None:
        name = f"request {other.turn.id[:_ID_CHARACTERS]}"
    return f"{name} ({', '.join(notes)})" if notes else name
