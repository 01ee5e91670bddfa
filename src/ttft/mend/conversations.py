"""Which earlier request a new one goes on from. Its text may be used, so a doubt means none."""

from collections import deque
from dataclasses import dataclass
from functools import reduce

from ttft.apis.segments import SYSTEM, USER
from ttft.mend.changing_text import Moved
from ttft.mend.chat import EARLY_MESSAGES, Chat, ChatMessage
from ttft.mend.differences import differences

MOST_REQUESTS = 2048
MOST_HELD_CHARS = 32 << 20
_CHARS_A_MESSAGE = 100  # What its keys take.
_LAST_QUESTIONS = 4  # Some clients put made-up turns between the last answer and the question.
_LONGEST_QUESTION_CHARS = 8000  # Of a longer one only a digest is held.
_LEAST_CONTEXT_CHARS = 200
_MOST_CHANGED_SHARE = 0.6
_LOOK_ALIKES = 16
_ALIKE_SHARE = 0.5


@dataclass(frozen=True, slots=True)
class _Seen:
    scope: str
    moved: Moved
    system_indexes: frozenset[int]  # All other messages before the question are its dialogue.
    asking_index: int
    question_key: int
    question: str
    held_chars: int


class SeenConversations:
    def __init__(self) -> None:
        self._seen: deque[_Seen] = deque()
        self._held_chars = 0

    def previous_of(self, scope: str, chat: Chat) -> Moved:
        """Two conversations may be alike to the letter. Only what both were sent then counts."""
        own = [each for each in self._seen if each.scope == scope]
        earlier = _that_asked(own, _last_answered(chat))
        earlier = [each for each in earlier if each.asking_index < chat.asking_index]
        for depth in sorted({each.asking_index for each in earlier}, reverse=True):
            at_depth = (each for each in earlier if each.asking_index == depth)
            if turns := [each.moved for each in at_depth if _leads_to(each, chat)]:
                return reduce(Moved.agreed_with, reversed(turns))
        alike = (each for each in reversed(own[-_LOOK_ALIKES:]) if _opens_alike(each.moved, chat))
        return next((each.moved.as_stranger() for each in alike), Moved())

    def add(self, scope: str, chat: Chat, moved: Moved) -> None:
        asking = chat.asking_index
        system = frozenset([n for n, each in enumerate(chat.messages) if each.role == SYSTEM])
        question = _question(chat.messages[asking])
        held_chars = len(question) + _CHARS_A_MESSAGE * len(chat.messages)
        held_chars += sum(len(each.text) + len(each.kept or "") for each in moved.early.values())
        held_chars += sum(len(note.text) for note in moved.notes)
        self._seen.append(
            _Seen(scope, moved, system, asking, chat.keys[asking], question, held_chars)
        )
        self._held_chars += held_chars
        while len(self._seen) > MOST_REQUESTS or self._held_chars > MOST_HELD_CHARS:
            self._held_chars -= self._seen.popleft().held_chars


def _question(message: ChatMessage) -> str:
    is_held = message.role == USER and message.chars <= _LONGEST_QUESTION_CHARS
    return "\n".join(message.texts) if is_held else ""


def _last_answered(chat: Chat) -> list[tuple[int, str]]:
    """Their keys and texts."""
    found = []
    for index in range(chat.asking_index - 1, 0, -1):
        message = chat.messages[index]
        if message.role != SYSTEM and chat.is_answered(index):
            found.append((chat.keys[index], _question(message)))
        if len(found) == _LAST_QUESTIONS:
            break
    return found


def _that_asked(seen: list[_Seen], answered: list[tuple[int, str]]) -> list[_Seen]:
    """Some clients add a reminder to the question, and take it off on the next turn."""
    if not answered:
        return []
    keys = {key for key, _ in answered}
    openings = tuple(text + "\n" for _, text in answered if text)
    return [
        each for each in seen if each.question_key in keys or each.question.startswith(openings)
    ]


def _leads_to(seen: _Seen, chat: Chat) -> bool:
    """Whether the request has all of its dialogue, in order, but for changes to early texts."""
    keys = seen.moved.client_keys[: seen.asking_index]
    at = 0
    for index, key in enumerate(keys):
        if index in seen.system_indexes:
            continue
        if index == EARLY_MESSAGES and keys[index:] == chat.keys[at : at + len(keys) - index]:
            return True  # As is usual, and far quicker to tell at once.
        if chat.keys[at : at + 1] == [key]:
            at += 1
        elif index >= at and chat.keys[index] == key:
            at = index + 1
        elif not _has_a_later_version(seen, index, chat):
            try:
                at = chat.keys.index(key, at) + 1
            except ValueError:
                return False
    return True


def _has_a_later_version(seen: _Seen, index: int, chat: Chat) -> bool:
    """Of context that came with the first request. A question that differs is another's."""
    old = "\n".join(each.text for each in seen.moved.early.values() if each.index == index)
    if not old or (len(old) < _LEAST_CONTEXT_CHARS and chat.is_answered(index)):
        return False
    for message in chat.messages[index : index + _LAST_QUESTIONS * 2]:
        if message.role == USER:
            found = differences(old, "\n".join(message.texts))
            changed_chars = sum(each.old_end - each.old_start for each in found)
            if changed_chars <= _MOST_CHANGED_SHARE * len(old):
                return True
    return False


def _opens_alike(moved: Moved, chat: Chat) -> bool:
    """By the length of the longest of its early texts, which is cheap and is checked later."""
    if not moved.early:
        return False
    path, longest = max(moved.early.items(), key=lambda pair: len(pair[1].text))
    ours = dict(chat.plain_texts(longest.index)) if longest.index < len(chat.messages) else {}
    return abs(len(ours.get(path, "")) - len(longest.text)) <= _ALIKE_SHARE * len(longest.text)
