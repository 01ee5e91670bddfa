"""The usage and timings in an answer that was not streamed."""

import contextlib

from ttft.apis import events
from ttft.apis.api import Api
from ttft.apis.reading import Reading
from ttft.apis.stream import READERS, decode_json


def read_whole(body: bytes, api: Api, reading: Reading) -> None:
    """Each API's whole answer has the shape of its stream's last event, or sits inside that."""
    answer = decode_json(body)
    if not isinstance(answer, dict):
        return
    last_events: dict[Api, events.Event] = {
        Api.OPENAI_RESPONSES: {"type": "response.completed", "response": answer},
        Api.ANTHROPIC: {"type": "message_delta", "usage": answer.get("usage")},
    }
    with contextlib.suppress(AttributeError, TypeError):
        READERS[api](last_events.get(api, answer), reading)
