"""What `ttft run` says when its command has ended: the turns, and then the findings."""

import math
import shlex
from collections.abc import Callable, Sequence
from functools import partial

import msgspec

from ttft.diagnose.fix_commands import NO_FIX_COMMANDS, FixCommands
from ttft.diagnose.mended import mends_that_were_on, totals_of
from ttft.diagnose.traffic.keeping import Assumptions
from ttft.diagnose.turns.recent import RecentTurns
from ttft.diagnose.turns.turn import ExplainedTurn
from ttft.diagnose.verdicts.traffic import TrafficDiagnosis, diagnose_traffic
from ttft.errors import TtftError
from ttft.record.record import Record, SideCall
from ttft.record.scrubbing import is_secret, without_credentials
from ttft.render.blocks import Block, Charts, Headline, RankedFinding, Report, Section, Text, Tone
from ttft.render.fix_commands import fix_commands_section
from ttft.render.mends import mends_section
from ttft.render.traffic import traffic_blocks
from ttft.render.turns import turns_section
from ttft.servers.remedy import ThroughProxy
from ttft.units import counted

_MOST_ROWS = 30
_LATEST_ROWS = 10


def run_report(
    lines: Sequence[bytes],
    is_partial: bool,
    arguments: Sequence[str],
    fix_for: Callable[[TrafficDiagnosis], FixCommands] = lambda diagnosis: NO_FIX_COMMANDS,
) -> Report:
    """`lines` are records and side calls. If partial, there were earlier ones.

    `arguments` are those that followed `ttft run`.
    """
    recent = RecentTurns(limit=len(lines))
    decoder = msgspec.json.Decoder(Record | SideCall)
    for line in map(decoder.decode, lines):
        if isinstance(line, Record):
            recent.add(line)
        else:
            recent.add_side_call(line)
    turns = recent.turns()
    if not turns:
        return Report("ttft run", "", [Headline("No request asked a model for tokens.")], [])

    shown = _telling(turns)
    blocks: list[Block] = [turns_section(shown)]
    if len(shown) < len(turns):
        note = f"Those are the last {_LATEST_ROWS} and the slowest others, of {len(turns):,}."
        blocks.append(Text(note, Tone.MUTED))
    loaded = recent.loaded()
    blocks += mends_section(totals_of(loaded), were_on=bool(mends_that_were_on(loaded.table)))
    try:
        diagnosis = diagnose_traffic(loaded, Assumptions(), turns=turns)
        headline, *details = traffic_blocks(diagnosis, Charts(list), partial(_run_again, arguments))
        findings = [each for each in details if _has_findings(each)]
        findings += fix_commands_section(fix_for(diagnosis))
        warnings = diagnosis.warnings
    except TtftError as error:
        headline, findings, warnings = Headline(str(error), Tone.BAD), [], []
    subject = ("The last " if is_partial else "") + counted(len(turns), "request")
    clients = ", ".join(dict.fromkeys(turn.client for turn in turns if turn.client))
    if clients:
        subject += f" from {clients}"
    return Report("ttft run", subject, [*blocks, Section("", [headline]), *findings], warnings)


def _run_again(arguments: Sequence[str], offer: ThroughProxy) -> str | None:
    """A command line that holds a key is not repeated."""
    command = shlex.join(["ttft", "run", "--mend-only", offer.mend, *arguments])
    has_key = without_credentials(command, ()) != command or any(
        word.startswith("-") and is_secret(word.partition("=")[0], "") for word in arguments
    )
    return offer.command() if has_key else command


def _has_findings(block: Block) -> bool:
    return isinstance(block, Section) and any(isinstance(b, RankedFinding) for b in block.blocks)


def _telling(turns: list[ExplainedTurn]) -> list[ExplainedTurn]:
    """As many as fit a screen, in their order. One that never had a token is the slowest."""

    def wait_ms(place: int) -> float:
        known_ms = turns[place].wait_ms
        return math.inf if known_ms is None else known_ms

    places = range(len(turns))
    earlier = sorted(places[:-_LATEST_ROWS], key=wait_ms, reverse=True)
    slowest = sorted(earlier[: _MOST_ROWS - _LATEST_ROWS])
    return [turns[place] for place in (*slowest, *places[-_LATEST_ROWS:])]
