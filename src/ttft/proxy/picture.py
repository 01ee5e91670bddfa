"""What the painter's process knows of recent requests, and the answers that it draws from that."""

from collections import OrderedDict
from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from ttft.diagnose.turns.recent import RecentTurns
from ttft.diagnose.turns.turn import ExplainedTurn
from ttft.proxy.recent import RECENT_RECORDS, Backlog, Remembered
from ttft.record.record import Fingerprint, Record, SideCall
from ttft.render.blocks import Report
from ttft.render.conversations import KnownPrompt, chosen_blocks, mended_blocks
from ttft.render.html import fragment_of, page_of, plotly_script, update_of
from ttft.render.proxy import Examined, examined, proxy_report
from ttft.render.proxy_state import ProxyState
from ttft.render.turns import TURN_HEADER, turn_line

_MOST_GAPS = 200
_MOST_SHARED_PARTS = 20_000
_decoder: msgspec.json.Decoder[Record | SideCall] = msgspec.json.Decoder(Record | SideCall)


class Picture:
    def __init__(self) -> None:
        self._recent = RecentTurns(RECENT_RECORDS)
        self._serials: OrderedDict[str, int] = OrderedDict()  # By id, of those in `_recent`.
        self._parts: dict[tuple[str, str, str], Fingerprint] = {}
        self._examined: Examined | None = None

    def add(self, backlog: Backlog) -> None:
        for serial, data in enumerate(backlog.lines, backlog.first_serial):
            self._examined = None
            line = _decoder.decode(data)
            if isinstance(line, SideCall):
                self._recent.add_side_call(line)
                continue
            while line.id in self._serials:  # A client may give all its requests one id.
                line.id += f"#{serial}"
            self._serials[line.id] = serial
            if len(self._serials) > RECENT_RECORDS:
                self._serials.popitem(last=False)
            line.fingerprints = self._shared(line.fingerprints)
            self._recent.add(_without_gaps(line))

    def page(self, state: ProxyState) -> bytes:
        return _encoded(page_of(self._report(state), is_live=True))

    def update(self, state: ProxyState, known_digests: Sequence[str]) -> bytes:
        return _encoded(update_of(self._report(state), known_digests))

    def script(self) -> bytes:
        return _encoded(plotly_script())

    def lines(self, serials: Sequence[int]) -> tuple[str, list[str]]:
        """With the header of their columns."""
        count = sum(serial >= serials[0] for serial in self._serials.values())
        turns = self._recent.latest(count) if count else []
        return TURN_HEADER, [turn_line(t) for t in turns if self._serials.get(t.id) in serials]

    def serials_to_compare(self, request_id: str) -> list[int]:
        """That of the request which it is compared with, if that is known, and then its own."""
        if not (turn := self._turn(request_id)):
            return []
        ids = filter(None, (turn.compared_with, turn.id))
        return [self._serials[id] for id in ids if id in self._serials]

    def difference(self, request_id: str, compared: list[Remembered], why_no_text: str) -> bytes:
        if not (turn := self._turn(request_id)):
            return b""
        known = list(map(_known_prompt, compared))
        prompts = (known[0], known[1]) if known[1:] else None
        blocks = chosen_blocks(turn, self._turn(turn.compared_with), prompts, why_no_text)
        if turn.mends and compared:
            blocks[1:1] = mended_blocks(known[-1], why_no_text)
        return _encoded(fragment_of(blocks))

    def _shared(self, parts: list[Fingerprint]) -> list[Fingerprint]:
        """One object for a part that every turn repeats, as many turns' parts are remembered."""
        if len(self._parts) > _MOST_SHARED_PARTS:
            self._parts.clear()
        return [self._parts.setdefault((p.where, p.role, p.digests), p) for p in parts]

    def _seen(self) -> Examined:
        self._examined = self._examined or examined(self._recent)
        return self._examined

    def _report(self, state: ProxyState) -> Report:
        return proxy_report(state, self._seen())

    def _turn(self, request_id: str | None) -> ExplainedTurn | None:
        return next((turn for turn in self._seen().turns if turn.id == request_id), None)


def _without_gaps(record: Record) -> Record:
    """With what a diagnosis needs of them. Decoded, a long answer's gaps take a megabyte."""
    if len(record.token_gaps_ms) <= _MOST_GAPS:
        return record
    clump = record.first_clump()
    return replace(
        record,
        token_gaps_ms=[],
        mean_gap_ms=record.itl_ms,
        tokens_with_first=round(clump[0]) if clump else None,
        last_token_ms=record.last_token_ms or (record.ttft_ms or 0) + sum(record.token_gaps_ms),
    )


def _known_prompt(remembered: Remembered) -> KnownPrompt:
    fingerprints = msgspec.json.decode(remembered.line, type=Record).fingerprints
    if held := remembered.prompt:
        return KnownPrompt(fingerprints, held.segments, held.secrets, held.mended)
    return KnownPrompt(fingerprints)


def _encoded(text: str) -> bytes:
    return text.encode(errors="replace")  # A prompt may hold half a character.
