"""What a load run sends, before it is put into words."""

from dataclasses import dataclass

from ttft.apis.request import Body


@dataclass(frozen=True, slots=True)
class Turn:
    """One request. Its text is synthetic unless it has `text` or a `body`."""

    input_tokens: int  # Without the earlier turns of its conversation.
    output_tokens: int
    # The prompt's leading blocks as (key, tokens). Prompts with the same keys share a prefix.
    blocks: tuple[tuple[int, int], ...] = ()
    text: str | None = None
    body: Body | None = None
    system: str = ""
    # The answer that later turns are to quote, in place of the server's own.
    scripted_answer: str | None = None
    keeps_own_limit: bool = False


@dataclass(frozen=True, slots=True)
class Job:
    """A conversation of one or more turns."""

    turns: tuple[Turn, ...]
    due_s: float | None = None
    # How often the user's file has been gone through. Each pass gets a fresh opening.
    lap: int = 0

    @property
    def tokens(self) -> int:
        total = history = 0
        for turn in self.turns:
            history += turn.input_tokens + turn.output_tokens
            total += history
        return total
