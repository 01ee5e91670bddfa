"""What a traced call's record says of the request, and what it leaves out."""

import httpx
import msgspec

import ttft
from tests.support.scripted import scripted, sse

CHAT = "/v1/chat/completions"
TOKEN = {"choices": [{"delta": {"content": "Hi"}}]}
HEADERS = {"Content-Type": "text/event-stream", "X-Kong-Proxy-Latency": "12"}
ROUTES = {CHAT: (200, HEADERS, sse(*[TOKEN] * 9, "[DONE]"))}
MESSAGES = [{"role": "system", "content": "Zebra rules"}, {"role": "user", "content": "Zebra"}]
ASKED = {"model": "m", "messages": MESSAGES, "stream": True, "n": 2, "cache_salt": "Zebra"}


def test_a_call_has_traits_and_fingerprints_but_no_text(recorded):
    headers = {"Authorization": "Zebra", "User-Agent": "codex_exec/Zebra"}
    with scripted(ROUTES) as (url, _), ttft.instrument(httpx.Client(headers=headers)) as client:
        client.post(url + CHAT, json=ASKED)
        client.post(url + CHAT, json={**ASKED, "messages": MESSAGES[:1]})
    first, second = recorded()
    assert (first.traits.client, first.traits.features) == ("Codex", ["several-answers"])
    assert (first.traits.gateway, first.gateway_ms) == ("Kong", 12)
    assert first.tokens_with_first == 9
    assert first.fingerprints[:1] == second.fingerprints != []
    assert b"Zebra" not in msgspec.json.encode(first)


def test_a_long_trace_still_describes_its_answer(recorded):
    with scripted(ROUTES) as (url, _), ttft.instrument(httpx.Client()) as client, ttft.trace():
        for _ in range(20):
            client.post(url + CHAT, json=ASKED)
    (record,) = recorded()
    assert [each.role for each in record.fingerprints] == ["system", "user"]
