"""The mend for a provider that caches only where it is asked to."""

from typing import Any

from ttft.apis.anthropic import ANTHROPIC
from ttft.apis.api import Api
from ttft.apis.request import Body

CACHE_KEY_FIELD = "prompt_cache_key"
_MARK = {"cache_control": {"type": "ephemeral"}}
_UNMARKABLE = ("thinking", "redacted_thinking")
# The last is written for the next turn. The one before is read, however many blocks came since.
_MARKED_QUESTIONS = 2


def with_cache_control(api: Api, body: Body) -> Body | None:
    """After the opening, which other conversations share, and after the latest questions."""
    messages = body.get("messages")
    if not (isinstance(messages, list) and all(isinstance(each, dict) for each in messages)):
        return None
    marked = {**body, "messages": list(messages)}
    roles = [each.get("role") for each in messages]
    asking = [index for index, role in enumerate(roles) if role in ("user", "tool")]
    indexes = asking[-_MARKED_QUESTIONS:]
    if api == ANTHROPIC and body.get("system"):
        marked["system"] = _marked(body["system"])
    elif api == ANTHROPIC and body.get("tools"):
        marked["tools"] = _marked(body["tools"])
    elif asking and asking[0] and roles[asking[0] - 1] == "system":
        indexes.append(asking[0] - 1)
    for index in indexes:
        if content := messages[index].get("content"):
            marked["messages"][index] = {**messages[index], "content": _marked(content)}
    return None if marked == body else marked


def _marked(content: Any) -> Any:
    blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
    if not (isinstance(blocks, list) and isinstance(last := blocks[-1], dict)):
        return content
    if last.get("type") in _UNMARKABLE or last.get("text") == "":
        return content
    return [*blocks[:-1], last | _MARK]
