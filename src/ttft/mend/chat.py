"""A request of any chat API as a list of messages, whose plain texts can be replaced."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

from ttft.apis.api import Api
from ttft.apis.outline import outline_of
from ttft.apis.request import Body
from ttft.apis.segments import (
    ASSISTANT,
    RESULT,
    SYSTEM,
    USER,
    Segment,
    message_segments,
    plain_role,
    segments_of,
    with_tools_after_system,
)
from ttft.schedule.replica import Outline

EARLY_MESSAGES = 24  # Only text in so many is ever moved.

BodyPath = tuple[str | int, ...]  # The keys that lead to a value.


class ChatMessage(NamedTuple):
    role: str
    texts: tuple[str, ...]
    chars: int


class Chat:
    """Message 0 stands for the tools and the instructions that have fields of their own."""

    def __init__(
        self, api: Api, body: Body, items: list[Any], earlier: "Chat | None" = None
    ) -> None:
        """The messages that an `earlier` version shares with it are not read again."""
        self._api, self.body, self._items = api, body, items
        opening = _message_of(segments_of({**body, api.prompt_field: []}))
        self.messages: list[ChatMessage] = [opening._replace(role=SYSTEM)]
        if earlier:
            known = dict(zip(map(id, earlier._items), earlier.messages[1:], strict=True))
            self.messages += [known.get(id(item)) or _message_in(item) for item in items]
        else:
            self.messages += map(_message_in, items)
        self.keys = list(map(hash, self.messages))

    @classmethod
    def of(cls, api: Api, body: Body, earlier: "Chat | None" = None) -> "Chat | None":
        """None if the body holds no conversation that ends in something to answer."""
        items = body.get(api.prompt_field)
        if isinstance(items, str) and api.takes_bare_text:
            items = [api.user_message(items)]
        if not (api.is_chat and isinstance(items, list)):
            return None
        chat = cls(api, body, items, earlier)
        return chat if chat.asking_index else None

    def outline(self, scope: str, reads_tools_first: bool) -> Outline:
        """Coarse past the early messages, within which no mend changes anything."""
        early = segments_of(
            {**self.body, self._api.prompt_field: self._items[: EARLY_MESSAGES - 1]}
        )
        outline = outline_of(scope, early if reads_tools_first else with_tools_after_system(early))
        tokens_a_char = outline.tokens / max(sum(len(each.text) for each in early), 1)
        tokens = [each.chars * tokens_a_char for each in self.messages[EARLY_MESSAGES:]]
        outline.blocks.extend(self.keys[EARLY_MESSAGES:])
        outline.ends[-1:] = accumulate(tokens, initial=outline.tokens)
        return outline

    @property
    def chars(self) -> int:
        return sum(each.chars for each in self.messages)

    @cached_property
    def asking_index(self) -> int:
        """Of the question or the tool's result that is to be answered. 0 if there is none."""
        indexes = range(len(self.messages) - 1, 0, -1)
        return next((n for n in indexes if self.messages[n].role in (USER, RESULT)), 0)

    def is_answered(self, index: int) -> bool:
        later = (self.messages[n].role for n in range(index + 1, len(self.messages)))
        return next((role for role in later if role != SYSTEM), None) == ASSISTANT

    def plain_texts(self, index: int) -> Iterator[tuple[BodyPath, str]]:
        """Those of a system or user message. No other kind is ever changed."""
        if index == 0:
            for name in self._api.instruction_fields:
                yield from _plain_texts(self.body.get(name), (name,))
        elif self.messages[index].role in (SYSTEM, USER):
            yield from _plain_texts(self._items[index - 1], (self._api.prompt_field, index - 1))

    def rewritten(self, texts: Mapping[BodyPath, str], notes: Mapping[int, str]) -> Body:
        """A note opens the user's message, or follows a tool's result in a message of its own."""
        field = self._api.prompt_field
        body = {**self.body, field: self._items}
        for path, text in texts.items():
            body = replaced(body, path, text)
        items = list(body[field])
        for index in sorted(notes, reverse=True):
            if self.messages[index].role == USER:
                items[index - 1] = self._opened_with(notes[index], items[index - 1])
            else:
                items.insert(index, self._api.user_message(notes[index]))
        return {**body, field: items}

    def _opened_with(self, note: str, item: Body) -> Body:
        field = self._api.content_field
        if isinstance(content := item[field], str):
            return {**item, field: note + content}
        return {**item, field: [self._api.text_part(note), *content]}

    def can_hold_note(self, index: int) -> bool:
        item, role = self._items[index - 1], self.messages[index].role
        if role == USER:
            return isinstance(item.get(self._api.content_field), str | list)
        is_last = index + 1 == len(self.messages)
        return role == RESULT and (is_last or self.messages[index + 1].role != RESULT)


def replaced(holder: Any, path: BodyPath, value: object) -> Any:
    """A copy that shares all but the path with the original."""
    if not path:
        return value
    copy = holder.copy()
    copy[path[0]] = replaced(holder[path[0]], path[1:], value) if path[1:] else value
    return copy


def _message_in(item: Any) -> ChatMessage:
    if role := plain_role(item):
        text = item["content"]
        return tuple.__new__(ChatMessage, (role, (text,), len(text)))  # In half a call's time.
    return _message_of(message_segments(item, ""))


def _message_of(segments: list[Segment]) -> ChatMessage:
    if len(segments) == 1:  # As most have.
        return ChatMessage(segments[0].role, (segments[0].text,), len(segments[0].text))
    roles, texts = {each.role for each in segments}, tuple(each.text for each in segments)
    role = next((each for each in (RESULT, ASSISTANT, USER) if each in roles), SYSTEM)
    return ChatMessage(role, texts, sum(map(len, texts)))


def _plain_texts(value: object, path: BodyPath) -> Iterator[tuple[BodyPath, str]]:
    if isinstance(value, dict):
        name = "parts" if "parts" in value else "content"
        value, path = value.get(name), (*path, name)
    if isinstance(value, str):
        yield path, value
    for number, part in enumerate(value if isinstance(value, list) else ()):
        if isinstance(part, dict) and isinstance(part.get("text"), str):
            yield (*path, number, "text"), part["text"]
