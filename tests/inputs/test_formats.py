import json
from types import SimpleNamespace

import pytest

from ttft.errors import InputError
from ttft.inputs import sources
from ttft.inputs.outcomes import failure
from ttft.inputs.sources import load

START_MS = 1_780_000_000_000


def test_a_new_format_is_two_functions_and_a_place_in_the_list(tmp_path, monkeypatch):
    def requests(result):
        for call in result["acme_calls"]:
            yield {"ttft_ms": call.get("wait_ms"), "failure": failure(call.get("error"))}

    acme = SimpleNamespace(
        recognises=lambda file: file.has_key("acme_calls"),
        read=lambda file: file.from_json("Acme", requests),
    )
    monkeypatch.setattr(sources, "FORMATS", [acme])
    (path := tmp_path / "a.json").write_text('{"acme_calls": [{"wait_ms": 250}, {"error": "no"}]}')
    table = load([path]).table
    assert (table.ok.tolist(), table["ttft_ms"][0]) == ([True, False], 250)
    path.write_text('{"acme_calls": [7]}')
    with pytest.raises(InputError, match="line 1: not as Acme writes it"):
        load([path])


@pytest.mark.parametrize(("word", "encoding"), [("Москва", "cp1251"), ("東京", "shift_jis")])
def test_a_tables_labels_keep_their_script(tmp_path, word, encoding):
    (path := tmp_path / "a.csv").write_text(f"ttft_ms;region\n120,5;{word}\n", encoding)
    table = load([path]).table
    assert (table["ttft_ms"].tolist(), table.labels("region").tolist()) == ([120.5], [word])


def test_an_unclosed_quote_names_its_line_however_far_down(tmp_path):
    rows = "100,eu\n" * 1999 + '100,"two\nlines"\n' + "100,eu\n" * 2500
    (path := tmp_path / "a.csv").write_text(f"Title\nttft_ms,region\n{rows}")
    assert len(load([path]).table) == 4500
    path.write_text(path.read_text() + '100,"eu\n100,eu\n')
    with pytest.raises(InputError, match="line 4504: not valid CSV"):
        load([path])


def span(name, parent, start_ms, end_ms, operation=None, first_token_ms=None, **more):
    attributes = {"gen_ai.operation.name": operation}
    if first_token_ms is not None:
        attributes["gen_ai.response.time_to_first_chunk"] = (first_token_ms - start_ms) / 1000
    return {
        "traceId": "t",
        "spanId": name,
        "parentSpanId": parent,
        "name": name,
        "startTimeUnixNano": (START_MS + start_ms) * 10**6,
        "endTimeUnixNano": (START_MS + end_ms) * 10**6,
        "attributes": [{"key": k, "value": {"stringValue": v}} for k, v in attributes.items() if v],
        **more,
    }


AGENT = [
    span("agent", "top", 100, 900, "invoke_agent"),
    span("a", "agent", 150, 900, "chat", first_token_ms=400),
]
TWO_ANSWERS = [
    span("a", "top", 100, 400, "chat", first_token_ms=200),
    span("b", "top", 500, 900, "chat", first_token_ms=700),
]
TOP = span("top", "", 0, 1000)


@pytest.mark.parametrize(
    ("spans", "ttfts_ms", "is_program"),
    [
        pytest.param([TOP, *AGENT], [300], True, id="a short program"),
        pytest.param(
            [span("top", "", -90_000, 1000, kind=2), *AGENT], [90_400], False, id="a slow server"
        ),
        pytest.param([TOP, span("auth", "top", 0, 90), *AGENT], [400], False, id="work before"),
        pytest.param([TOP, TWO_ANSWERS[0]], [200], False, id="a handler"),
        pytest.param([TOP, *TWO_ANSWERS], [100, 200], True, id="a loop of questions"),
        pytest.param(
            [TOP, span("tool", "top", 400, 500, "execute_tool"), *TWO_ANSWERS],
            [700],
            False,
            id="a loop of tools",
        ),
        pytest.param(
            [TOP, span("rewrite", "top", 0, 400, "chat"), TWO_ANSWERS[1]],
            [700],
            False,
            id="an unstreamed call first",
        ),
        pytest.param(
            [TOP, TWO_ANSWERS[0], span("vllm", "a", 120, 390, "chat", 190, kind=2)],
            [200],
            False,
            id="the model server's own span",
        ),
    ],
)
def test_which_span_is_the_request(tmp_path, spans, ttfts_ms, is_program):
    export = {"resourceSpans": [{"scopeSpans": [{"spans": spans}]}]}
    (path := tmp_path / "a.json").write_text(json.dumps(export))
    loaded = load([path])
    assert loaded.table["ttft_ms"].tolist() == ttfts_ms
    assert any("'top' is taken for a program" in text for text in loaded.warnings) == is_program
