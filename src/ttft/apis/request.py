"""A request in terms that all APIs share."""

from dataclasses import dataclass, replace
from itertools import cycle
from typing import Any

Body = dict[str, Any]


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

    def as_one_text(self) -> str:
        return "\n\n".join(filter(None, (self.system, *self.history, self.user)))

    def without_system_role(self) -> "TextPrompt":
        """Its instructions open the first turn instead."""
        if not self.system:
            return self
        texts = [*self.history, self.user]
        texts[0] = f"{self.system}\n\n{texts[0]}"
        return replace(self, system="", history=tuple(texts[:-1]), user=texts[-1])


def objects_in(holder: Body, name: str) -> list[Body]:
    """Those in the list of this name. A body may have any shape."""
    values = holder.get(name)
    return [each for each in values if isinstance(each, dict)] if isinstance(values, list) else []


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
