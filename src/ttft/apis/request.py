"""A request in terms that all APIs share."""

import re
from dataclasses import dataclass, replace
from itertools import cycle
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ttft.apis.api import Api

Body = dict[str, Any]

_NO_SYSTEM_ROLE = re.compile(r"(?i)system.*(support|allow)|must alternate")


@dataclass(frozen=True, slots=True)
class TextPrompt:
    """`system` is what several requests may share; `history` alternates user, assistant."""

    user: str
    max_tokens: int
    system: str = ""
    history: tuple[str, ...] = ()
    # Set to ask for caching of `system`, where a provider wants to be asked.
    cache_key: str | None = None

    def turns(self) -> list[Body]:
        roles = cycle(("user", "assistant"))
        return [{"role": next(roles), "content": text} for text in (*self.history, self.user)]

    def messages(self) -> list[Body]:
        opening = [{"role": "system", "content": self.system}] if self.system else []
        return opening + self.turns()

    def without_system_role(self) -> "TextPrompt":
        """Its instructions open the first turn instead."""
        if not self.system:
            return self
        texts = [*self.history, self.user]
        texts[0] = f"{self.system}\n\n{texts[0]}"
        return replace(self, system="", history=tuple(texts[:-1]), user=texts[-1])


Prompt = TextPrompt  # SHIM


@dataclass(frozen=True, slots=True)
class Dialect:
    """An API as one server speaks it."""

    api: "Api"
    model: str
    server: str | None = None  # SHIM
    takes_system_role: bool = True
    takes_stream_options: bool = True
    takes_max_tokens: bool = True
    takes_ignore_eos: bool = False
    takes_cache_key: bool = False
    takes_cache_breakpoints: bool = False

    def body(self, prompt: TextPrompt) -> Body:
        if not self.takes_system_role:
            prompt = prompt.without_system_role()
        return self.streaming(self.api.body(prompt, self))

    def streaming(self, body: Body) -> Body:
        return self.api.streaming(body, self)

    def adapted_to(self, complaint: str) -> "Dialect | None":
        """A dialect without what a server refused, if the complaint names an optional part."""
        if self.takes_stream_options and "stream_options" in complaint:
            return replace(self, takes_stream_options=False)
        if self.takes_max_tokens and "max_completion_tokens" in complaint:
            return replace(self, takes_max_tokens=False)
        if self.takes_system_role and _NO_SYSTEM_ROLE.search(complaint):
            return replace(self, takes_system_role=False)
        return None


def merged(body: Body, extra: Body) -> Body:
    """Lay `extra` over `body`, object by object. A null removes a field."""
    result = dict(body)
    for name, value in extra.items():
        if value is None:
            result.pop(name, None)
        elif isinstance(value, dict) and isinstance(result.get(name), dict):
            result[name] = merged(result[name], value)
        else:
            result[name] = value
    return result


def takes_cache_breakpoints(model: str) -> bool:  # SHIM
    return bool(__import__("ttft.servers.openai", fromlist=["x"]).takes_cache_breakpoints(model))
