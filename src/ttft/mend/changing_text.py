"""The mend for text that changes early in a prompt: its current value goes last, in a note.

A stretch that keeps changing gives way to a placeholder. A long user message, such as a
repository's map, stays as the conversation first had it, and its changes are listed. Each note
is sent again where it first stood, so that a turn extends the one before it byte for byte.
"""

import operator
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import NamedTuple

from ttft.apis.request import Body
from ttft.apis.segments import SYSTEM
from ttft.mend import notes
from ttft.mend.chat import EARLY_MESSAGES, BodyPath, Chat, ChatMessage
from ttft.mend.differences import Replacement, differences, withdraws
from ttft.mend.stretches import MOST_MOVED_CHARS, ChangingStretch, followed
from ttft.schedule.prefix_index import common_length

_LEAST_SPARED_CHARS = 256
_LEAST_KEPT_CHARS = 1000  # Of a message that stays as it first was.
_VALUE_CHARS = 300  # So little may be moved even if it is all that the instructions say.
# Old notes fill the context. Past both of these they are all dropped, at the price of one miss.
_MOST_NOTE_CHARS, _MOST_NOTE_SHARE = 8000, 0.25


@dataclass(frozen=True, slots=True)
class EarlyText:
    index: int  # Of its message.
    text: str  # As the client last sent it.
    stretches: tuple[ChangingStretch, ...] = ()
    kept: str | None = None  # The earlier version that is sent in its place.


class Note(NamedTuple):
    position: int  # The index of its message.
    text: str
    values: Mapping[str, str]  # That it brings up to date, by name.


@dataclass(frozen=True, slots=True)
class Moved:
    """What was done to a request, as far as its next turn needs to know."""

    early: Mapping[BodyPath, EarlyText] = field(default_factory=dict)
    client_keys: list[int] = field(default_factory=list)  # Of its messages.
    sent_keys: list[int] = field(default_factory=list)  # The same as sent on, without notes.
    notes: tuple[Note, ...] = ()
    is_first: bool = True  # No earlier turn was seen.
    is_stranger: bool = False  # It only opens alike, so none of its text may be used.

    def as_stranger(self) -> "Moved":
        """Only where its instructions changed just now, as a clock's do in every conversation."""
        early = {
            path: EarlyText(
                each.index, each.text, tuple(s for s in each.stretches if not s.quiet_turns)
            )
            for path, each in self.early.items()
        }
        return Moved(early, self.client_keys, is_first=False, is_stranger=True)

    def agreed_with(self, other: "Moved") -> "Moved":
        """What holds whichever of the two a request goes on from."""
        agreed = common_length(self.sent_keys, other.sent_keys)
        return replace(
            self,
            early={
                path: each
                for path, each in self.early.items()
                if each.index < agreed or each.stretches or each.kept is None
            },
            sent_keys=self.sent_keys[:agreed],
            notes=self.notes[: common_length(self.notes, other.notes)],
        )


def move_changing_text(chat: Chat, previous: Moved) -> tuple[Body | None, Moved]:
    """The body is None if the request passes as it is."""
    body, moved = _moved(chat, previous)
    note_chars = sum(len(note.text) for note in moved.notes[1:])
    if note_chars > _MOST_NOTE_CHARS and note_chars > _MOST_NOTE_SHARE * chat.chars:
        return _moved(chat, replace(previous, sent_keys=[], notes=()))
    return body, moved


def _moved(chat: Chat, previous: Moved) -> tuple[Body | None, Moved]:
    asking = chat.asking_index
    early: dict[BodyPath, EarlyText] = {}
    sent_texts: dict[BodyPath, str] = {}
    sent_keys = list(chat.keys)
    values: dict[str, str] = {}  # Current ones, by name.
    in_place: dict[str, str] = {}  # The versions that kept messages show.
    texts_before: list[str] = []
    for index in range(min(asking, EARLY_MESSAGES) if chat.can_hold_note(asking) else 0):
        is_cached = previous.sent_keys[:index] == sent_keys[:index]
        swaps = {}
        for path, text in chat.plain_texts(index):
            now = early[path] = _learnt(chat, previous, path, EarlyText(index, text), is_cached)
            if now.kept is None:
                sent = _without_stretches(now, values)
            else:
                sent, name = now.kept, notes.name_of_message(now.kept, texts_before)
                in_place[name], values[name] = sent, text
            texts_before.append(sent)
            if sent != text:
                sent_texts[path] = swaps[text] = sent
        if swaps:
            role, texts, _ = chat.messages[index]
            swapped = tuple(swaps.get(text, text) for text in texts)
            sent_keys[index] = hash(ChatMessage(role, swapped, sum(map(len, swapped))))

    all_notes = _notes_still_cached(chat, previous, sent_keys, values, in_place)
    known = in_place | {name: text for note in all_notes for name, text in note.values.items()}
    if changed := {name: text for name, text in values.items() if known.get(name) != text}:
        updates = [notes.update(name, known.get(name), text) for name, text in changed.items()]
        all_notes.append(Note(asking, notes.note_of(updates), changed))
    is_first = previous.is_stranger or not previous.client_keys
    moved = Moved(early, chat.keys, sent_keys, tuple(all_notes), is_first)
    if not (sent_texts or all_notes):
        return None, moved
    return chat.rewritten(sent_texts, {note.position: note.text for note in all_notes}), moved


def _without_stretches(early: EarlyText, values: dict[str, str]) -> str:
    """Adds what it takes out to `values`."""
    pieces, at = [], 0
    for stretch in early.stretches:
        if stretch.is_moved:
            name = notes.name_of_stretch(len(values) + 1)
            values[name] = early.text[stretch.start : stretch.end]
            pieces += [early.text[at : stretch.start], notes.placeholder(name), stretch.ending]
            at = stretch.end
    return "".join(pieces) + early.text[at:] if pieces else early.text


def _notes_still_cached(
    chat: Chat,
    previous: Moved,
    sent_keys: list[int],
    values: Mapping[str, str],
    in_place: Mapping[str, str],
) -> list[Note]:
    """Behind a difference a note would be computed again anyway, and so is left out."""
    agreed = common_length(previous.sent_keys, sent_keys)
    kept = []
    for note in previous.notes:
        # A note opens a user's message, so the client may have taken a reminder off its end.
        is_cached = note.position <= agreed and note.position < chat.asking_index
        if not (is_cached and chat.can_hold_note(note.position)):
            break
        kept.append(note)
    latest = {name: text for note in kept for name, text in note.values.items()}
    for name, text in latest.items():
        if name not in values or (name not in in_place and withdraws(text, values[name])):
            return []
    return kept


def _learnt(
    chat: Chat, previous: Moved, path: BodyPath, now: EarlyText, is_cached: bool
) -> EarlyText:
    """`is_cached` says that all before its message is sent as it was on the last turn."""
    before = previous.early.get(path)
    is_system = chat.messages[now.index].role == SYSTEM
    # Where the next message differs too, this one was edited, or has made way for another.
    following = slice(now.index + 1, now.index + 2)
    stays = is_cached and chat.keys[following] == previous.client_keys[following]
    if before is None or not (is_system or (stays and not previous.is_stranger)):
        return now
    if before.text == now.text:
        quiet = tuple(followed(before.stretches, now.text, now.text, [], False))
        return EarlyText(now.index, before.text, quiet, None if is_system else before.kept)

    found = differences(before.text, now.text)
    spared_chars = _stable_chars_behind(chat, previous, now, found)
    stretches = followed(before.stretches, before.text, now.text, found, previous.is_first)
    is_values = all(each.is_moved and not each.is_listing for each in stretches)
    moved_chars = sum(each.chars for each in stretches if each.is_moved)
    if not is_system and len(now.text) >= _LEAST_KEPT_CHARS:
        if before.kept is None and stretches and is_values and moved_chars <= _VALUE_CHARS:
            return replace(now, stretches=tuple(stretches))
        return replace(now, kept=_version_to_keep(before, now, previous, spared_chars))
    is_most_of_it = moved_chars > max(_VALUE_CHARS, _instruction_chars(chat, now) / 2)
    is_worth_it = spared_chars >= max(_LEAST_SPARED_CHARS, moved_chars - _moved_chars(before))
    if is_most_of_it or moved_chars > MOST_MOVED_CHARS or not is_worth_it:
        return now
    return replace(now, stretches=tuple(stretches))


def _version_to_keep(
    before: EarlyText, now: EarlyText, previous: Moved, spared_chars: int
) -> str | None:
    # Two conversations may ask one first question about two documents that are much alike. Only
    # an answer that both requests hold shows that the earlier text is this conversation's own.
    if previous.is_first:
        return None
    was_sent_whole = now.index < len(previous.sent_keys) and not _moved_chars(before)
    only_shrinks = set(now.text.splitlines()) < set(before.text.splitlines())
    if only_shrinks or not was_sent_whole or spared_chars < _LEAST_SPARED_CHARS:
        return None
    listed_chars = len(notes.update("", before.text, now.text))
    is_small = listed_chars <= min(spared_chars, len(now.text), MOST_MOVED_CHARS)
    return (before.kept or before.text) if is_small else None


def _stable_chars_behind(
    chat: Chat, previous: Moved, now: EarlyText, found: list[Replacement]
) -> int:
    """What a server would compute again for this change, though it was sent before."""
    chars = len(now.text) - found[0].new_start - sum(map(_new_chars, found))
    message = chat.messages[now.index]
    chars += message.chars - len(now.text)
    if now.index and message.role == SYSTEM:  # Most templates put the tools behind it.
        chars += chat.messages[0].chars
    later = slice(now.index + 1, None)
    are_same = map(operator.eq, chat.keys[later], previous.client_keys[later])
    return chars + sum([each.chars for each in compress(chat.messages[later], are_same)])


def _instruction_chars(chat: Chat, now: EarlyText) -> int:
    if chat.messages[now.index].role != SYSTEM:
        return len(now.text)
    indexes = range(min(len(chat.messages), EARLY_MESSAGES))
    system = (index for index in indexes if chat.messages[index].role == SYSTEM)
    return sum(len(text) for index in system for _, text in chat.plain_texts(index))


def _new_chars(difference: Replacement) -> int:
    return difference.new_end - difference.new_start


def _moved_chars(early: EarlyText) -> int:
    return sum(each.chars for each in early.stretches if each.is_moved)
