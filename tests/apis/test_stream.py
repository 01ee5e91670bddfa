import json
import zlib
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.replay_stream import load_case, payload
from tests.support.scripted import sse
from ttft.apis.framing import ServerSentEvents
from ttft.apis.known import APIS, api_named
from ttft.apis.openai_chat import OPENAI_CHAT
from ttft.apis.stream import StreamParser

CASES = sorted((Path(__file__).parents[1] / "support/streams").glob("*.json"))
MS = 1_000_000


def writes_of(case):
    inflate = zlib.decompressobj(31).decompress if "Content-Encoding" in case["headers"] else bytes
    return [(write["at_ms"] * MS, inflate(payload(write))) for write in case["writes"]]


def read(api, writes):
    parser = StreamParser(api_named(api))
    for at_ns, data in writes:
        parser.feed(data, at_ns)
    parser.finish()
    reading = parser.reading
    first_ns, visible_ns = [*reading.token_times_ns, None][0], reading.first_visible_ns
    return {
        "ok": reading.ended and not reading.error and not parser.malformed,
        "ttft_ms": None if first_ns is None else first_ns / MS,
        "ttfv_ms": None if visible_ns is None else visible_ns / MS,
        "output_tokens": reading.output_tokens,
        "cached_tokens": reading.cached_tokens,
        "buffered": reading.buffered,
    }


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_case_reads_the_same_split_at_any_byte(path):
    case = load_case(path)
    writes = writes_of(case)
    single_bytes = [(at_ns, data[i : i + 1]) for at_ns, data in writes for i in range(len(data))]
    assert read(case["api"], single_bytes) == case["expect"]
    for number, (at_ns, data) in enumerate(writes):
        for cut in range(len(data)):
            split = [
                *writes[:number],
                (at_ns, data[:cut]),
                (at_ns, data[cut:]),
                *writes[number + 1 :],
            ]
            assert read(case["api"], split) == case["expect"]


def test_a_token_arrives_when_its_last_byte_does():
    wire = sse({"choices": [{"delta": {"content": "潮"}}]})
    for cut in range(1, len(wire)):
        assert read("openai-chat", [(10 * MS, wire[:cut]), (20 * MS, wire[cut:])])["ttft_ms"] == 20


@pytest.mark.parametrize(
    ("texts", "visible_at"),
    [
        (["<th", "ink>a</thi", "nk>", "\n", "b"], 5),
        (["\n", "<think>", "a", "</think>b"], 4),
        (["a", "b", "</", "think>", " ", "c"], 6),
        (["<", "b>bold"], 1),
        (["<"], 1),
        (["Use <think> and", " </think>", " tags"], 1),
        (["<think>", "never ends"], None),
    ],
)
def test_inline_thinking_is_not_visible(texts, visible_at):
    events = [sse({"choices": [{"delta": {"content": text}}]}) for text in texts] + [sse("[DONE]")]
    result = read("openai-chat", [(at * MS, event) for at, event in enumerate(events, 1)])
    assert (result["ttft_ms"], result["ttfv_ms"]) == (1, visible_at)


@pytest.mark.parametrize(
    ("api", "wire"),
    [
        ("anthropic", b'event: error\ndata: {"type":"error","error":{"message":"boom"}}\n\n'),
        ("openai-chat", b"event: error\ndata: boom\n\n"),
        (
            "openai-chat",
            sse({"choices": [{"finish_reason": "error"}], "error": {"message": "boom"}}),
        ),
        (
            "openai-responses",
            sse({"type": "response.failed", "response": {"error": {"message": "boom"}}}),
        ),
        ("openai-responses", sse({"type": "error", "message": "boom"})),
        ("gemini", b'{\n  "error": {\n    "code": 503,\n    "message": "boom"\n  }\n}\n'),
        ("ollama", b'{"error":"boom"}'),
    ],
)
def test_errors_inside_a_stream(api, wire):
    parser = StreamParser(api_named(api))
    parser.feed(wire, 0)
    parser.finish()
    assert parser.reading.error == "boom"


def test_server_timings_are_read_in_milliseconds():
    found = {}
    for name in (
        "ollama-clean",
        "chat-reasoning-only",
        "chat-reasoning-content",
        "anthropic-clean",
    ):
        case = load_case(CASES[0].with_stem(name))
        parser = StreamParser(api_named(case["api"]))
        parser.feed(b"".join(data for _, data in writes_of(case)), 0)
        found[name] = parser.reading
    assert (found["ollama-clean"].server.load_ms, found["ollama-clean"].server.prefill_ms) == (
        120,
        75,
    )
    assert found["chat-reasoning-only"].server.queue_ms == 110
    assert found["chat-reasoning-content"].server.prefill_ms == 115
    assert found["anthropic-clean"].input_tokens == 14 + 2048


def test_event_framing():
    events = ServerSentEvents().feed(
        b"\xef\xbb\xbfdata: a\rdata:  b\r\r: c\n\ndata\n\ndata: lost\n"
    )
    assert events == [b"a\n b", b""]


FIELDS = (
    "choices delta content text usage timings type message candidates parts done error response "
    "tool_calls item output_tokens usageMetadata metrics reasoning_details"
)
JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.sampled_from(["", "x", "message_delta"]),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(FIELDS.split()), inner)
    ),
)


@given(st.sampled_from(APIS), st.lists(JSON, max_size=4))
def test_odd_events_never_raise(api, events):
    wire = b"".join(json.dumps(e).encode() + b"\n" if api.is_json_lines else sse(e) for e in events)
    assert read(api.name, [(MS, wire)])["ttft_ms"] in (None, 1)


TEXTS = st.sampled_from(["a", "b c", "", "content", '"', "\\", "é", "<", "/think>", "\n", 'a\t"b'])
ENDS = st.sampled_from([None, None, None, "stop"])
PADS = st.sampled_from(["", "x", "Zq7", "a-b"])


@given(st.lists(st.tuples(TEXTS, ENDS, PADS)), st.booleans())
def test_skipping_the_decoding_of_alike_events_changes_nothing(events, is_padded):
    def reading_of(ids, at_once):
        parser, reads = StreamParser(OPENAI_CHAT), []
        for (text, end, padding), name in zip(events, ids, strict=True):
            event = {"id": name, "choices": [{"delta": {"content": text}, "finish_reason": end}]}
            event |= {"obfuscation": padding} if is_padded else {}
            reads.append(b"data: %b\n\n" % json.dumps(event, ensure_ascii=False).encode())
        for start in range(0, len(reads), at_once):
            some = reads[start : start + at_once]
            if at_once == 1:
                parser.feed(some[0], start)
            else:
                parser.feed_each(some, list(range(start, start + len(some))))
        reading = parser.reading
        return parser.event_count, reading.token_times_ns, reading.first_visible_ns, reading.ended

    alike, decoded = [0] * len(events), reading_of(range(len(events)), at_once=1)
    assert reading_of(alike, at_once=1) == reading_of(alike, at_once=2) == decoded


def test_a_long_event_is_read_whole_from_many_reads():
    text = "".join(map(str, range(50_000)))
    wire = b'data: {"choices":[{"delta":{"content":"%b"}}]}\n\n' % text.encode()
    parser = StreamParser(OPENAI_CHAT)
    parser.reading.texts = []
    for start in range(0, 2 * len(wire), 4000):
        parser.feed((2 * wire)[start : start + 4000], 1)
    assert parser.reading.texts == [text, text]
