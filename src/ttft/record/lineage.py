"""Which earlier prompt each prompt goes on from."""

from dataclasses import dataclass

from ttft.record.record import Fingerprint

DISTINCT_BYTES = 40  # A shorter message may well recur by chance.
_ALIKE_SIZE_SHARE = 0.1
_MOST_TWINS = 64
_MOST_UNANSWERED = 256


@dataclass(slots=True, eq=False)
class SentPrompt:
    row: int
    at: float
    host: str | None
    model: str | None
    tools: str | None
    parts: list[Fingerprint]
    chains: list[int]  # Before the first part, and after each: a hash of all up to there.
    opening_parts: int  # The tools and instructions, ahead of the dialogue.
    known_parts: int = 0  # Those that an earlier prompt began with.
    conversation: int = 0
    turn: int = 1
    previous_row: int | None = None
    sequel: "SentPrompt | None" = None  # The latest answered turn that goes on from it.
    # Other conversations that opened with this very prompt, and have not gone on yet.
    twins: list["SentPrompt"] | None = None

    @property
    def opening_bytes(self) -> int:
        return sum([part.size_bytes for part in self.parts[: self.opening_parts]])


class Latest:
    """The last prompt to have each key. It holds at least the latest half of what fits."""

    def __init__(self) -> None:
        self.new: dict[int, SentPrompt] = {}
        self._old: dict[int, SentPrompt] = {}

    def get(self, key: int) -> SentPrompt | None:
        return self.new.get(key) or self._old.get(key)

    def age(self) -> None:
        self.new, self._old = {}, self.new


class Lineage:
    """The surest sign comes first, as "continue" and a stock answer recur in any conversation."""

    def __init__(self) -> None:
        self._wholes, self._endings = Latest(), Latest()
        self._unanswered: dict[int, SentPrompt] = {}

    def age(self) -> None:
        self._wholes.age()
        self._endings.age()

    def earlier_try(self, sent: SentPrompt, is_answered: bool) -> SentPrompt | None:
        """The same first turn, if that had no answer."""
        unanswered = self._unanswered
        earlier = unanswered.pop(sent.chains[-1], None)
        if not is_answered:
            if len(unanswered) >= _MOST_UNANSWERED:
                del unanswered[next(iter(unanswered))]
            unanswered[sent.chains[-1]] = sent
        return earlier

    def remember(self, sent: SentPrompt) -> None:
        parts, last, endings = sent.parts, len(sent.parts) - 1, self._endings.new
        if sent.turn == 1 and (twin := self._wholes.get(sent.chains[-1])):
            sent.twins = [each for each in (*(twin.twins or ()), twin) if not each.sequel]
            del sent.twins[:-_MOST_TWINS]
            twin.twins = None
        self._wholes.new[sent.chains[-1]] = sent
        endings[_pair_key(parts, last)] = sent
        endings[hash(parts[last].digests)] = sent
        if last:
            endings[~_pair_key(parts, last - 1)] = sent
        if last >= sent.opening_parts:
            endings[_dialogue_key(sent, last)] = sent

    def repeated_turn(self, sent: SentPrompt) -> SentPrompt | None:
        """The same prompt, which is now answered anew. Any two conversations may open alike."""
        same = self._wholes.get(sent.chains[-1])
        return same if same and same.turn > 1 else None

    def previous_turn(self, sent: SentPrompt, holder: SentPrompt | None) -> SentPrompt | None:
        """`holder` is the last prompt to have had the longest prefix of this one."""
        if holder and len(holder.parts) <= sent.known_parts < len(sent.parts):
            found: SentPrompt | None = _latest_continued(sent, holder)
        else:
            found = self._by_ending(sent) or self._by_prefix(sent, holder)
            found = found or _by_answers(sent, holder)
        if found and found.twins:
            waiting = (each for each in (*found.twins, found) if not each.sequel)
            return next(waiting, found)
        return found

    def _by_ending(self, sent: SentPrompt) -> SentPrompt | None:
        """The prompt that ended with messages which this one has, whatever changed before them."""
        parts = sent.parts
        for last in range(len(parts) - 2, max(sent.known_parts - 2, -1), -1):
            if found := self._endings.get(_pair_key(parts, last)):
                return self._endings.get(_dialogue_key(sent, last)) or found
            if parts[last].size_bytes >= DISTINCT_BYTES and (
                found := self._endings.get(hash(parts[last].digests))
            ):
                return found
            # Some clients add a reminder to the last message, and take it out on the next turn.
            if last + 3 < len(parts) and (found := self._endings.get(~_pair_key(parts, last))):
                return found
        # A short first question, behind instructions that have changed.
        if sent.known_parts < sent.opening_parts < len(parts) - 2:
            found = self._endings.get(_dialogue_key(sent, sent.opening_parts))
            if (
                found
                and not found.sequel
                and is_alike_in_size(sent.opening_bytes, found.opening_bytes)
            ):
                return found
        return None

    def _by_prefix(self, sent: SentPrompt, holder: SentPrompt | None) -> SentPrompt | None:
        """An older turn that this one extends: it was edited after that, or compacted."""
        for length in range(min(sent.known_parts, len(sent.parts) - 1), 0, -1):
            found = self._wholes.get(sent.chains[length])
            # The opening may have changed since that turn, and before the one that is edited.
            if not found and length > sent.opening_parts + 1:
                found = self._endings.get(_dialogue_key(sent, length - 1))
            if found:
                is_same = holder is not None and holder.conversation == found.conversation
                return holder if holder and is_same and _keeps_questions(sent, holder) else found
        return None


def count_opening_parts(parts: list[Fingerprint]) -> int:
    if not parts[0].role:  # Older records don't tell, but most prompts open with instructions.
        return min(2 if parts[0].where == "tools" else 1, len(parts) - 1)
    count = 0
    while count < len(parts) and parts[count].role in ("tools", "system"):
        count += 1
    return count


def is_alike_in_size(size_bytes: float, other_bytes: float) -> bool:
    """Two system prompts this near in size are taken for one, edited."""
    return abs(size_bytes - other_bytes) <= _ALIKE_SIZE_SHARE * size_bytes


def _latest_continued(sent: SentPrompt, turn: SentPrompt) -> SentPrompt:
    """An opening may change back to that of an old turn, as when a few tools are shuffled."""
    while turn.sequel and _extends_dialogue(sent, turn.sequel):
        turn = turn.sequel
    return turn


def _extends_dialogue(sent: SentPrompt, earlier: SentPrompt) -> bool:
    ours, theirs = sent.parts[sent.opening_parts :], earlier.parts[earlier.opening_parts :]
    pairs = zip(ours, theirs, strict=False)
    return len(theirs) < len(ours) and all(own.digests == other.digests for own, other in pairs)


def _by_answers(sent: SentPrompt, holder: SentPrompt | None) -> SentPrompt | None:
    """The latest prompt all of whose answers this one has, and more.

    aider puts its files and its question behind the history, so no turn's end is in the next.
    """
    found, answers = None, _answers(sent)
    while holder and (theirs := _answers(holder)) and len(theirs) < len(answers):
        later = iter(answers)
        if not all(answer in later for answer in theirs):
            break
        found, holder = holder, holder.sequel
    return found


def _answers(sent: SentPrompt) -> list[str]:
    return [part.digests for part in sent.parts if part.role == "assistant"]


def _keeps_questions(sent: SentPrompt, holder: SentPrompt) -> bool:
    """Behind the place where they part, as a compaction does and an edit does not."""
    theirs = {part.digests for part in holder.parts[sent.known_parts :]}
    return any(
        part.role == "user" and part.size_bytes >= DISTINCT_BYTES and part.digests in theirs
        for part in sent.parts[sent.known_parts : -1]
    )


def _pair_key(parts: list[Fingerprint], last: int) -> int:
    return hash((parts[last - 1].digests if last else "", parts[last].digests))


def _dialogue_key(sent: SentPrompt, last: int) -> int:
    """The last two parts, with the first question and the length, which tell talks apart."""
    first = sent.parts[min(sent.opening_parts, last)]
    ending = _pair_key(sent.parts, last) if last > sent.opening_parts else 0
    return hash((first.digests, last - sent.opening_parts, ending))
