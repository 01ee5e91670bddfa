"""What every API has to say about itself."""

import re
from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import ClassVar

from ttft.apis.events import Event
from ttft.apis.reading import Reading
from ttft.apis.request import Body, TextPrompt, merged


@dataclass(frozen=True)
class Api(ABC):
    """Each API's file has one subclass, which overrides what differs, and one instance of it."""

    name: ClassVar[str]  # As --api takes it and records store it.

    # Addressing it.
    path: ClassVar[str]  # Where it generates.
    path_pattern: ClassVar[str | None] = None  # If others will do too. It may have a group `model`.
    models_path: ClassVar[str] = "/models"
    version: ClassVar[str | None] = "/v1"  # None if its paths are at the server's root.
    stream_query: ClassVar[str | None] = None
    headers: ClassVar[tuple[tuple[str, str], ...]] = ()
    key_header: ClassVar[str | None] = None  # If the key is no bearer token.
    is_imitated: ClassVar[bool] = True  # So it is worth trying on an unknown server.

    # Where its requests keep what.
    prompt_field: ClassVar[str] = "messages"
    is_chat: ClassVar[bool] = False  # That field holds a list of messages.
    takes_bare_text: ClassVar[bool] = False  # In place of that list.
    content_field: ClassVar[str] = "content"  # Of a message.
    instruction_fields: ClassVar[tuple[str, ...]] = ()
    assistant_roles: ClassVar[tuple[str, ...]] = ()
    result_roles: ClassVar[tuple[str, ...]] = ()  # Those of a tool's result.
    media_fields: ClassVar[tuple[str, ...]] = ()
    cache_marker: ClassVar[str | None] = None
    limit_fields: ClassVar[tuple[str, ...]] = ("max_tokens",)
    limit_holder: ClassVar[str | None] = None  # The object that holds those, if not the body.
    effort_path: ClassVar[tuple[str, ...]] = ()  # To the field that says how hard to think.
    # In a copy of a user's request, these would write to what a provider stores, or undo the cap.
    never_resent_fields: ClassVar[tuple[str, ...]] = ()
    is_stored_by_default: ClassVar[bool] = False  # Unless `store` is false.

    # How its answers come.
    is_json_lines: ClassVar[bool] = False  # Otherwise it sends server-sent events.
    ends_with_done: ClassVar[bool] = False

    def __str__(self) -> str:
        return self.name

    @abstractmethod
    def body(self, prompt: TextPrompt, dialect: "Dialect") -> Body:
        """Without what `streaming` adds."""

    def text_part(self, text: str) -> Body:
        """For a message whose content is a list."""
        return {"type": "text", "text": text}

    def user_message(self, text: str) -> Body:
        return {"role": "user", self.content_field: text}

    def assistant_message(self, text: str) -> Body:
        return {"role": "assistant", self.content_field: text}

    def streaming(self, body: Body, dialect: "Dialect") -> Body:
        """Aim a body at the model, and ask for a stream with usage."""
        return {**body, "model": dialect.model, "stream": True}

    @abstractmethod
    def read_event(self, event: Event, reading: Reading) -> None:
        """It may raise AttributeError or TypeError if the event has another shape."""

    def as_last_event(self, answer: Event) -> Event:
        """The event that would hold the usage of this answer, which was not streamed."""
        return answer

    def asks_for_stream(self, path: str, stream_field: object) -> bool:
        return bool(stream_field)

    def find_path(self, path: str) -> re.Match[str] | None:
        """Its own ending, if the path has it."""
        return re.search(f"{self.path_pattern or self.path}$", path)

    def generates_at(self, path: str) -> bool:
        """For someone else's request, which may be to any kind of service."""
        return self.find_path(path) is not None

    def path_for(self, model: str) -> str:
        return self.path

    def is_own_body(self, body: Body) -> bool:
        """Whether a request's shape gives this API away."""
        return False

    def would_take(self, body: Body) -> bool:
        """For a request whose shape gives no API away."""
        return False

    def is_own_listing(self, entry: Body) -> bool:
        """Whether an entry in a list of models gives this API away."""
        return False


@dataclass(frozen=True, slots=True)
class Dialect:
    """An API as one server speaks it."""

    api: Api
    model: str
    takes_system_role: bool = True
    takes_stream_options: bool = True
    takes_max_tokens: bool = True
    takes_ignore_eos: bool = False
    takes_cache_key: bool = False
    takes_cache_breakpoints: bool = False
    takes_cache_control: bool = False  # Anthropic's breakpoints, in OpenAI's API.
    least_output_tokens: int = 1  # It refuses a lower cap on the answer.
    refused_fields: tuple[str, ...] = ()
    # For every prompt: the options that the model is loaded with, lest it be loaded again.
    load_fields: Body = field(default_factory=dict, hash=False)

    def body(self, prompt: TextPrompt) -> Body:
        if not self.takes_system_role:
            prompt = prompt.without_system_role()
        if prompt.max_tokens < self.least_output_tokens:
            prompt = replace(prompt, max_tokens=self.least_output_tokens)
        body = self.api.body(prompt, self)
        return self.streaming(merged(body, self.load_fields) if self.load_fields else body)

    def streaming(self, body: Body) -> Body:
        body = self.api.streaming(body, self)
        if self.refused_fields:
            return {name: body[name] for name in body if name not in self.refused_fields}
        return body
