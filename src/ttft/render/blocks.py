"""What a report is made of. Every string here is plain text, whoever wrote it: never markup."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import StrEnum

from ttft.diagnose.prompts.difference import Fate, ShownLine
from ttft.render.charts import Chart


class Tone(StrEnum):
    PLAIN = "plain"
    MUTED = "muted"
    STRONG = "strong"
    GOOD = "good"
    DOUBTFUL = "doubtful"
    BAD = "bad"


@dataclass
class Headline:
    text: str
    tone: Tone = Tone.STRONG
    subject: str = ""  # If it is not the report's own.


@dataclass
class Text:
    text: str
    tone: Tone = Tone.PLAIN
    label: str = ""  # The labels of neighbours form a column.


@dataclass
class Bar:
    share: float


Cell = str | Text | Bar


@dataclass
class Grid:
    """A row starts with its name. The other cells are figures, and may stop short."""

    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    name: str = ""  # For a program to find it by.
    ends_in_words: bool = False  # Each row's last cell is a sentence, which wraps.


@dataclass
class PhaseBar:
    name: str
    ms: float
    source: str
    start_share: float
    share: float


@dataclass
class Waterfall:
    phases: list[PhaseBar]


@dataclass
class RankedFinding:
    """A finding in words."""

    rank: int
    cause: str
    gain: str
    notes: Sequence[str]
    evidence: str
    fix: str
    offer: str = ""  # What a mend would do in place of the fix.
    command: str = ""  # That does it. Never wrapped.


@dataclass
class Commands:
    """Never wrapped, so that they can be pasted."""

    lines: list[str]


@dataclass
class ChangedLines:
    """Each starts with "-" or "+", or else names a place."""

    lines: Sequence[str]


@dataclass
class Expandable:
    """A row that opens. Where nothing can open, only its label and text are shown."""

    key: str  # The same each time that a live report is built.
    label: str
    text: str
    note: str
    blocks: list["Block"]
    is_open: bool = False


@dataclass
class Charts:
    """Only a writer that draws calls `build`."""

    build: Callable[[], list[Chart]]


@dataclass
class PromptStretch:
    fate: Fate
    title: str
    note: str
    lines: Sequence[ShownLine]


@dataclass
class Difference:
    """One prompt beside another, part by part. Only a page shows it."""

    stretches: Sequence[PromptStretch]


@dataclass
class TurnBar:
    """A request in words, and its tokens as a bar. Tokens that can't be split are `unsplit`."""

    key: str
    label: str
    kind: str
    wait: str
    wait_ms: float
    figures: Sequence[str]  # Prompt, new and recomputed tokens.
    tokens: dict[str, int]
    reason: str
    tone: Tone
    blocks: Sequence["Block"] | None  # What choosing it shows. None is for a live page to fetch.


@dataclass
class TurnBatch:
    """A few turns, which a live page is sent again only if one of them changes."""

    key: str
    bars: list[TurnBar]
    is_folded: bool


@dataclass
class DrawnConversation:
    key: str
    title: str
    note: str
    advice: Sequence[str]
    most_tokens: int
    longest_ms: float
    batches: list[TurnBatch]
    is_folded: bool


@dataclass
class Conversations:
    """Only a page shows them."""

    conversations: Sequence[DrawnConversation]


@dataclass
class Section:
    title: str
    blocks: Sequence["Block"]


@dataclass
class SideBySide:
    blocks: Sequence[Section]


@dataclass
class Detail:
    """Left out where room is short."""

    blocks: Sequence["Block"]


Block = (
    Headline
    | Text
    | Grid
    | Waterfall
    | RankedFinding
    | Commands
    | ChangedLines
    | Expandable
    | Charts
    | Difference
    | Conversations
    | Section
    | SideBySide
    | Detail
)


@dataclass
class Report:
    title: str
    subject: str
    blocks: list[Block]
    warnings: Sequence[str]
