import copy
import random

import pytest

from ttft.apis.fingerprinting import FINE_CHARS, MAX_PARTS, Fingerprinter
from ttft.apis.segments import Segment
from ttft.apis.traits import FEATURES, features_of, without_feature
from ttft.workload.text import WORDS

FUNCTION = {"type": "function", "function": {"name": "f"}}


def saying(*parts):
    return {"messages": [{"role": "user", "content": list(parts)}]}


ASKING = [
    ("tools", {"tools": [FUNCTION], "tool_choice": "auto"}),
    ("forced-tool", {"tool_choice": "required"}),
    ("forced-tool", {"toolConfig": {"functionCallingConfig": {"mode": "ANY"}}}),
    ("schema", {"response_format": {"type": "json_schema", "json_schema": {}}}),
    ("schema", {"response_format": {"type": "json_object", "schema": {}}}),
    ("schema", {"text": {"format": {"type": "json_schema"}}}),
    ("schema", {"format": {"type": "object"}}),
    ("json", {"format": "json"}),
    ("json", {"response_format": {"type": "json_object"}}),
    ("grammar", {"structured_outputs": {"regex": "a+"}}),
    ("images", saying({"type": "image_url", "image_url": {"url": "u"}})),
    ("images", saying({"type": "tool_result", "content": [{"type": "image", "source": {}}]})),
    ("images", {"messages": [{"role": "user", "content": "Hi", "images": ["AA=="]}]}),
    ("audio", {"contents": [{"parts": [{"inlineData": {"mimeType": "audio/wav"}}]}]}),
    ("files", {"input": [{"role": "user", "content": [{"type": "input_file"}]}]}),
    ("thinking", {"thinking": {"type": "adaptive"}}),
    ("thinking", {"chat_template_kwargs": {"enable_thinking": True}}),
    ("logprobs", {"logprobs": True, "top_logprobs": 3}),
    ("prompt-logprobs", {"prompt_logprobs": 0}),
    ("several-answers", {"n": 2}),
    ("web-search", {"web_search_options": {}}),
    ("cache-off", {"cache_prompt": False}),
    ("short-keep-alive", {"keep_alive": 0}),
    ("short-keep-alive", {"keep_alive": "1m30s"}),
]


@pytest.mark.parametrize(("feature", "body"), ASKING)
def test_a_feature_is_found_and_can_be_taken_out(feature, body):
    before = copy.deepcopy(body)
    assert features_of(body) == [feature]
    assert features_of(without_feature(body, feature)) == []
    assert body == before


def test_fields_that_ask_for_nothing_are_no_features():
    body = {"tools": [], "n": 1, "reasoning_effort": "none", "think": False, "cache_prompt": True}
    body |= {"response_format": {"type": "text"}, "thinking": {"type": "disabled"}}
    for keep_alive in (-1, "-1m", "5m", "1h", 3600, None):
        assert features_of({**body, "keep_alive": keep_alive}) == []


def test_taking_one_feature_out_leaves_the_others():
    body = {"tools": [FUNCTION, {"type": "web_search"}], "tool_choice": "required", "think": True}
    assert without_feature(body, "web-search") == {**body, "tools": [FUNCTION]}
    assert without_feature(body, "thinking") == {**body, "think": False}
    assert without_feature(body, "tools") == {"think": True}


@pytest.mark.parametrize("junk", [None, 7, "text", [[]], [{"type": []}], {"type": {}}, [{}]])
def test_a_body_of_any_shape_is_read(junk):
    body = {name: junk for _, asking in ASKING for name in asking}
    for feature in FEATURES:
        assert feature not in features_of(without_feature(body, feature))


def prose(words, seed=0):
    return " ".join(random.Random(seed).choices(WORDS, k=words))


def parts(*texts):
    return [Segment(f"messages[{n}].content", "user", text) for n, text in enumerate(texts)]


def pieces(fingerprint):
    return [fingerprint.digests[at : at + 8] for at in range(0, len(fingerprint.digests), 8)]


def test_a_parts_digests_do_not_depend_on_what_came_before():
    session = parts(*(prose(100, seed) for seed in range(700)))
    (alone,) = Fingerprinter(b"key").fingerprints(session[-1:])
    assert Fingerprinter(b"key").fingerprints(session)[-1] == alone
    assert len(pieces(alone)) > 1
    assert Fingerprinter().fingerprints(session[-1:]) != [alone]


def test_the_pieces_behind_an_edit_come_out_as_before():
    text = prose(5000)
    plain, edited = Fingerprinter().fingerprints(parts(text, f"It is noon. {text}"))
    assert pieces(plain)[0] != pieces(edited)[0]
    assert pieces(plain)[-90:] == pieces(edited)[-90:]


@pytest.mark.parametrize(
    "texts", [["é" * (FINE_CHARS + 9), "more", ""], ["a word"] * (MAX_PARTS + 50)], ids=len
)
def test_sizes_sum_to_the_whole_prompt_past_the_limits(texts):
    found = Fingerprinter().fingerprints(parts(*texts))
    assert sum(each.size_bytes for each in found) == len("".join(texts).encode())
    assert len(found) <= MAX_PARTS
