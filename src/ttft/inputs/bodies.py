"""Reading a user's own request bodies: JSON Lines or a JSON array, of any of the APIs."""

from collections.abc import Iterator
from pathlib import Path

from ttft.apis.request import Body
from ttft.errors import InputError
from ttft.inputs.documents import MAX_NESTING, json_values, read_text

# In the order in which a server lays them out, which is what a prefix cache sees.
_PROMPT_FIELDS = (
    *("tools", "system", "instructions", "systemInstruction", "system_instruction"),
    *("messages", "contents", "input", "prompt"),
)
_BATCH_WRAPPERS = ("body", "params", "request")
_MEDIA_FIELDS = (
    "image_url",
    "images",
    "inlineData",
    "inline_data",
    "input_audio",
    "source",
    "file",
)


def unwrapped(entry: Body) -> Body:
    """The body inside a batch file's entry or a record."""
    return next(
        (entry[name] for name in _BATCH_WRAPPERS if isinstance(entry.get(name), dict)), entry
    )


def as_body(value: object, place: str) -> Body:
    """Checks that it holds a prompt."""
    if isinstance(value, dict):
        body = unwrapped(value)
        try:
            if prompt_text(body):
                return body
        except RecursionError:
            raise InputError(f"{place}: nested deeper than {MAX_NESTING} levels.") from None
    raise InputError(f"{place}: not a request body (no messages, prompt, input or contents).")


def read_bodies(path: Path) -> list[Body]:
    values = json_values(read_text(path), path)
    bodies = [as_body(value, f"{path}, line {line}") for line, value in values]
    if not bodies:
        raise InputError(f"{path} holds no request bodies.")
    return bodies


def prompt_text(body: Body) -> str:
    """All the text that a body puts before the model."""
    return "\n".join(
        text for name in _PROMPT_FIELDS for text in _texts(body.get(name), name == "tools")
    )


def _texts(value: object, with_names: bool, depth: int = 0) -> Iterator[str]:
    if depth > MAX_NESTING:
        raise RecursionError
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item, with_names, depth + 1)
    elif isinstance(value, dict):
        for name, item in value.items():
            if with_names:
                yield name
            elif name in _MEDIA_FIELDS or name in ("type", "cache_control"):
                continue
            yield from _texts(item, with_names, depth + 1)


def output_limit(body: Body) -> int | None:
    nested = [body.get(name) for name in ("generationConfig", "options")]
    names = (
        "max_completion_tokens",
        "max_tokens",
        "max_output_tokens",
        "maxOutputTokens",
        "num_predict",
    )
    limits = (
        part.get(name) for part in (body, *nested) if isinstance(part, dict) for name in names
    )
    return next((limit for limit in limits if isinstance(limit, int) and limit > 0), None)


def estimate_tokens(text: str) -> int:
    """About four bytes a token, which also roughly holds outside the Latin alphabet."""
    return round(len(text.encode(errors="replace")) / 4)
