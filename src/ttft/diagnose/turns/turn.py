"""One request as every report of turns shows it."""

from enum import StrEnum

from msgspec import Struct

from ttft.record.record import Mending


class RequestKind(StrEnum):
    TURN = "turn"
    SIDE = "side"  # The client's own: a title, a summary, a delegated task.
    BRANCH = "branch"  # An edit or a regeneration of a turn that had an answer.
    RETRY = "retry"  # It failed, and the client sent it again.
    UNKNOWN = "unknown"  # Its record does not tell what its prompt shares with others.


class ExplainedTurn(Struct, kw_only=True):
    """Unknown is None. Where all are known, cached, recomputed and new tokens sum to the input."""

    id: str
    due_at: float | None = None
    conversation: int | None = None
    turn: int | None = None
    kind: RequestKind = RequestKind.UNKNOWN
    wait_ms: float | None = None  # To the first visible token, or until the client gave up.
    input_tokens: int | None = None
    cached_tokens: int | None = None
    new_tokens: int | None = None
    recomputed_tokens: int | None = None  # Sent before, and computed again.
    is_estimate: bool = False  # The server did not count the prompt, or what it had cached.
    cause: str | None = None
    where: str | None = None  # The part of the prompt, or the option, model or host.
    why: str | None = None
    failure: str | None = None
    client: str | None = None
    compared_with: str | None = None  # The id of a request.
    waited_for: str | None = None  # The id of a request.
    evicted_by: str | None = None  # The id of a request.
    mends: list[Mending] = []
    warming_tokens: int | None = None  # Computed for the proxy since the request before.

    @property
    def name(self) -> str:
        if self.kind is RequestKind.SIDE:
            return "a side request"
        if self.turn is None:
            return "another request"
        return f"turn {self.turn} of conversation {self.conversation}"
