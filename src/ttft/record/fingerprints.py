"""What prompts' fingerprints tell: their conversations, what was sent before, and what changed."""

import heapq
import math
from collections import Counter
from itertools import count
from typing import NamedTuple

from ttft.record.edits import (
    Edit,
    bytes_a_piece,
    bytes_kept,
    bytes_stranded,
    common_pieces,
    edit_of,
    pieces_of,
)
from ttft.record.lineage import Latest, Lineage, SentPrompt, count_opening_parts, is_alike_in_size
from ttft.record.record import DIGEST_CHARS, Fingerprint, Record
from ttft.record.tool_digests import edits_label, tool_edits

_REMEMBERED_KEYS = 1 << 19
# A change matters if this much behind it was sent before. Between strangers, also this share.
_LEAST_STRANDED_BYTES, _LEAST_STRANDED_SHARE = 256, 0.25
_PROBED_PIECES = 4
_VARIANT_SHARE = 0.5  # Of a prompt, stranded had only the one before it been cached.
CACHE_KEY = "cache_salt or prompt_cache_key"
_INSTRUCTION_BYTES = 160  # Nobody types so long a message twice.
_KEY_VALUES = 1 << 24  # As many as a compact column tells apart.


class Reuse(NamedTuple):
    """Shares are of one prompt."""

    conversation: float
    turn: float
    prompt_bytes: float = math.nan
    prompt_key: float = math.nan  # The same for the same prompt.
    extends: float = 0  # 1 if it begins with the whole of its conversation's last prompt.
    shared_share: float = 0  # From its start, with an earlier prompt.
    shared_age_s: float = math.nan  # Since that was last sent.
    shared_elsewhere: float = 0  # 1 if it went to another host then.
    stranded_share: float = 0  # Sent before too, but behind a change.
    # With nothing stranded: it was sent before, but the prompt just before it differed here.
    broke_at: str | None = None
    broke_role: str | None = None
    broke_how: Edit | None = None
    broke_tools: str | None = None  # Which of them changed, and how.
    changed_system_too: float = 0  # 1 if it broke at the tools, and the system prompt changed too.
    found_row: float = math.nan  # Among the records of its own file.
    # Distances in rows, which stay true when files are joined.
    previous_offset: float = math.nan  # To the turn that it goes on from.
    repeats_offset: float = math.nan  # To the same prompt, if that was a later turn.
    earlier_offset: float = math.nan  # To the prompt that it broke from, or shares most with.
    opening_bytes: float = math.nan  # Of its tools and instructions.
    ending_key: float = math.nan  # The same for the same long last message of a user.
    brings_result: float = 0  # 1 if a tool's result follows the model's last message.


UNKNOWN_REUSE = Reuse(math.nan, math.nan, shared_share=math.nan, stranded_share=math.nan)


class ReuseFinder:
    """Give it requests in the order in which they were sent, or near it."""

    def __init__(self) -> None:
        self._prefixes, self._texts, self._lineage = Latest(), Latest(), Lineage()
        self._keys = 0
        self._last: SentPrompt | None = None
        self._conversations, self._arrivals = count(1), count()
        self._prefilling: list[tuple[float, int, SentPrompt]] = []

    def add(self, record: Record, row: int) -> Reuse:
        """`row` is its place among all the records."""
        # A server that stores the history is sent only the end of each prompt.
        is_stored = record.traits and "stored-history" in record.traits.features
        if is_stored or not record.fingerprints:
            return UNKNOWN_REUSE
        # No cache need hold a prompt before its first token.
        while self._prefilling and self._prefilling[0][0] <= record.due_at:
            self._remember(heapq.heappop(self._prefilling)[2])
        parts = record.fingerprints
        chains = [hash((record.model, record.traits and record.traits.cache_scope))]
        for part in parts:
            chains.append(hash((chains[-1], part.digests)))
        sent = SentPrompt(
            row=row,
            at=record.due_at,
            host=record.host,
            model=record.model,
            tools=record.traits.tool_digests if record.traits else None,
            parts=parts,
            chains=chains,
            opening_parts=count_opening_parts(parts),
        )
        reuse = self._reuse_of(sent, is_answered=record.ttft_ms is not None)
        if record.ttft_ms is not None:
            cached_at = record.due_at + record.ttft_ms / 1000
            heapq.heappush(self._prefilling, (cached_at, next(self._arrivals), sent))
        return reuse

    def _reuse_of(self, sent: SentPrompt, is_answered: bool) -> Reuse:
        parts = sent.parts
        sent.known_parts, pieces, holder = self._longest_prefix(sent)
        first = sent.known_parts
        repeated = previous = earlier = None
        if first == len(parts):
            repeated = self._lineage.repeated_turn(sent)
        else:
            previous = self._lineage.previous_turn(sent, holder)
            earlier = previous or self._look_alike(parts[first:])
            if earlier and not previous and _takes_text_along(sent, earlier):
                previous = earlier
        self._place(sent, repeated, previous, is_answered)
        common = _common_parts(sent, earlier) if earlier else 0
        has_broken = earlier is not None and _has_broken(sent, earlier, common)
        if previous and has_broken and holder and holder.conversation == sent.conversation:
            # A change back to what an older turn had is a change all the same.
            first, holder = common, previous
            pieces = common_pieces(parts[first], previous.parts[first])

        total_bytes = sum(part.size_bytes for part in parts) or 1
        inside_bytes = pieces * bytes_a_piece(parts[first]) if pieces else 0.0
        tools_bytes = _tools_behind(parts, first)
        shared_bytes = sum(part.size_bytes for part in parts[:first]) + inside_bytes - tools_bytes
        reuse = Reuse(
            conversation=sent.conversation,
            turn=sent.turn,
            prompt_bytes=total_bytes,
            prompt_key=sent.chains[-1] % _KEY_VALUES,
            extends=previous is not None and common == len(previous.parts),
            shared_share=shared_bytes / total_bytes,
            shared_age_s=sent.at - holder.at if holder else math.nan,
            shared_elsewhere=holder is not None and holder.host != sent.host,
            previous_offset=math.nan if sent.previous_row is None else sent.row - sent.previous_row,
            found_row=sent.row,
            repeats_offset=sent.row - repeated.row if repeated else math.nan,
            earlier_offset=sent.row - holder.row if holder else math.nan,
            opening_bytes=sent.opening_bytes,
            ending_key=_ending_key(parts[-1]),
            brings_result=_brings_result(parts),
        )
        if tools_bytes and holder and not earlier:
            earlier, common, has_broken = holder, first, True
        stranded_bytes = 0.0
        if earlier and has_broken and first < len(parts) and common < len(earlier.parts):
            ours, theirs = parts[first:], earlier.parts[common:]
            stranded_bytes = bytes_stranded(ours, theirs, pieces, is_conversation=bool(previous))
            if (
                previous
                or stranded_bytes
                or is_alike_in_size(ours[0].size_bytes, theirs[0].size_bytes)
            ):
                stranded_bytes += tools_bytes
        behind_bytes = total_bytes - shared_bytes
        least_bytes = 0.0 if previous else _LEAST_STRANDED_SHARE * behind_bytes
        if earlier and stranded_bytes >= max(_LEAST_STRANDED_BYTES, least_bytes):
            return reuse._replace(
                stranded_share=min(stranded_bytes, behind_bytes) / total_bytes,
                broke_at=ours[0].where if sent.chains[0] == earlier.chains[0] else CACHE_KEY,
                broke_role=ours[0].role or None,
                broke_how=edit_of(ours, theirs, is_conversation=bool(previous)),
                broke_tools=_tools_changed(sent, earlier),
                changed_system_too=ours[0].where == "tools" and _has_other_system(sent, earlier),
                earlier_offset=sent.row - earlier.row,
            )
        if previous and (moved_bytes := _moved_bytes(sent, previous, common)):
            return reuse._replace(
                stranded_share=min(moved_bytes, behind_bytes) / total_bytes,
                broke_at=parts[-1].where,
                broke_role=parts[-1].role or None,
                broke_how=Edit.MOVED,
            )
        last = None if previous or holder in (None, self._last) else self._last
        if last and (part := _variation(sent, last, _VARIANT_SHARE * total_bytes)):
            return reuse._replace(broke_at=part.where, broke_role=part.role, broke_how=Edit.CHANGED)
        return reuse

    def _place(
        self,
        sent: SentPrompt,
        repeated: SentPrompt | None,
        previous: SentPrompt | None,
        is_answered: bool,
    ) -> None:
        if repeated:
            sent.conversation, sent.turn = repeated.conversation, repeated.turn
            sent.previous_row = repeated.previous_row
        elif previous:
            sent.conversation, sent.turn = previous.conversation, previous.turn + 1
            sent.previous_row = previous.row
            if is_answered:
                previous.sequel = sent
        elif earlier_try := self._lineage.earlier_try(sent, is_answered):
            sent.conversation = earlier_try.conversation
        else:
            sent.conversation = next(self._conversations)

    def _longest_prefix(self, sent: SentPrompt) -> tuple[int, int, SentPrompt | None]:
        """In whole parts and then pieces, with the last prompt that began so."""
        whole, holder = len(sent.parts), None
        while whole and not (holder := self._prefixes.get(sent.chains[whole])):
            whole -= 1
        digests = sent.parts[whole].digests if whole < len(sent.parts) else ""
        pieces = 0
        for end in range(DIGEST_CHARS, len(digests), DIGEST_CHARS):
            if not (longer := self._prefixes.get(hash((sent.chains[whole], digests[:end])))):
                break
            pieces, holder = pieces + 1, longer
        return whole, pieces, holder

    def _look_alike(self, parts: list[Fingerprint]) -> SentPrompt | None:
        """The prompt that had the most of a sample of the largest part."""
        pieces = pieces_of(max(parts, key=lambda part: part.size_bytes))
        sample = pieces[:: -(len(pieces) // _PROBED_PIECES + 1)]
        votes = Counter(filter(None, (self._texts.get(hash(piece)) for piece in sample)))
        return max(votes, key=lambda sent: (votes[sent], sent.at), default=None)

    def _remember(self, sent: SentPrompt) -> None:
        parts, self._last = sent.parts, sent
        self._lineage.remember(sent)
        self._prefixes.new.update(dict.fromkeys(sent.chains[1:], sent))
        for number in range(sent.known_parts, len(parts)):
            digests, before = parts[number].digests, sent.chains[number]
            for end in range(DIGEST_CHARS, len(digests) + 1, DIGEST_CHARS):
                self._prefixes.new[hash((before, digests[:end]))] = sent
                self._texts.new[hash(digests[end - DIGEST_CHARS : end])] = sent
            self._keys += len(digests) // DIGEST_CHARS
        self._keys += len(parts)
        if self._keys > _REMEMBERED_KEYS:
            self._keys = 0
            for latest in (self._prefixes, self._texts, self._lineage):
                latest.age()


def _ending_key(part: Fingerprint) -> float:
    is_instruction = part.role == "user" and part.size_bytes >= _INSTRUCTION_BYTES
    return hash(part.digests) % _KEY_VALUES if is_instruction else math.nan


def _brings_result(parts: list[Fingerprint]) -> bool:
    roles = (part.role for part in reversed(parts) if part.role in ("assistant", "result"))
    return next(roles, None) == "result"


def _tools_changed(sent: SentPrompt, earlier: SentPrompt) -> str | None:
    if sent.tools is None or earlier.tools is None or sent.tools == earlier.tools:
        return None
    return edits_label(tool_edits(earlier.tools, sent.tools))


def _has_other_system(sent: SentPrompt, earlier: SentPrompt) -> bool:
    def digests(prompt: SentPrompt) -> list[str]:
        opening = prompt.parts[: prompt.opening_parts]
        return [part.digests for part in opening if part.role == "system"]

    return digests(sent) != digests(earlier)


def _common_parts(sent: SentPrompt, earlier: SentPrompt) -> int:
    common = min(len(sent.parts), len(earlier.parts))
    while common and sent.chains[common] != earlier.chains[common]:
        common -= 1
    return common


def _has_broken(sent: SentPrompt, earlier: SentPrompt, common: int) -> bool:
    """A conversation that grows has not, whatever it reads again, or if only its end was edited."""
    if sent.model != earlier.model:  # Another model's cache would be of no use anyway.
        return False
    if sent.chains[0] != earlier.chains[0]:  # Only within a conversation is a new key a mistake.
        return sent.conversation == earlier.conversation
    if len(sent.parts) > len(earlier.parts):
        return common < len(earlier.parts) - 1
    return common < len(sent.parts)


def _takes_text_along(sent: SentPrompt, earlier: SentPrompt) -> bool:
    """One answer and one question longer, and the new question has the last one's passages."""
    if len(sent.parts) != len(earlier.parts) + 2 or sent.chains[0] != earlier.chains[0]:
        return False
    return _moved_bytes(sent, earlier, _common_parts(sent, earlier)) > 0


def _moved_bytes(sent: SentPrompt, previous: SentPrompt, common: int) -> float:
    """Text that the last turn's question had, and that was taken from there to this turn's."""
    if common != len(previous.parts) - 1 or len(sent.parts) <= len(previous.parts):
        return 0.0
    return bytes_kept(sent.parts[-1], previous.parts[-1], skipped=0, is_conversation=False)


def _tools_behind(parts: list[Fingerprint], changed: int) -> int:
    """Most chat templates put the tools after the system prompt, so a change there loses them.

    A server that puts them first says so by its cached count.
    """
    if not 0 < changed < len(parts) or parts[0].where != "tools":
        return 0
    is_system = all(part.role == "system" for part in parts[1 : changed + 1])
    return parts[0].size_bytes if is_system else 0


def _variation(sent: SentPrompt, last: SentPrompt, least_bytes: float) -> Fingerprint | None:
    """The system prompt in which the two differ, if much of what follows is the same."""
    common = _common_parts(sent, last)
    ours, theirs = sent.parts[common:], last.parts[common:]
    if sent.chains[0] != last.chains[0] or not (ours and theirs and ours[0].role == "system"):
        return None
    if not is_alike_in_size(ours[0].size_bytes, theirs[0].size_bytes):
        return None
    pieces = common_pieces(ours[0], theirs[0])
    stranded_bytes = bytes_stranded(ours, theirs, pieces, is_conversation=False)
    return ours[0] if stranded_bytes + _tools_behind(sent.parts, common) >= least_bytes else None
