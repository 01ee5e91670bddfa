"""Other tools' exports. Each file is written here, in the shape that the tool gives it."""

import csv
import json
import re

import duckdb
import numpy as np
import pytest
from typer.testing import CliRunner

from ttft.cli.app import app, run
from ttft.errors import InputError
from ttft.inputs.sources import load

START_S = 1_780_000_000  # 2026-05-28 20:26:40


def at(seconds):
    return f"2026-05-28T20:26:{40 + seconds:06.3f}Z"


@pytest.fixture
def read(tmp_path):
    def read(content, name="file.json", **options):
        path = tmp_path / name
        if name.endswith(".csv"):
            with path.open("w", newline="") as file:
                headings = dict.fromkeys(key for row in content for key in row)
                writer = csv.DictWriter(file, headings)
                writer.writeheader()
                for row in content:
                    writer.writerow(
                        {k: json.dumps(v) if isinstance(v, dict) else v for k, v in row.items()}
                    )
        elif name.endswith((".jsonl", ".parquet")):
            path.write_text("".join(json.dumps(row) + "\n" for row in content))
        else:
            path.write_text(content if isinstance(content, str) else json.dumps(content, indent=1))
        if name.endswith(".parquet"):
            lines = path.rename(tmp_path / "lines.jsonl")
            duckdb.connect().read_json(str(lines)).write_parquet(str(path))
        return load([path], **options)

    return read


def first(loaded, *names):
    return pytest.approx([loaded.table[name][0] for name in names], abs=0.01)


def failures(loaded):
    return loaded.table.labels("failure").tolist()


TOKENS = ("input_tokens", "cached_tokens", "output_tokens", "reasoning_tokens")
GENERATION = {
    "id": "a",
    "traceId": "t",
    "type": "GENERATION",
    "startTime": at(0),
    "completionStartTime": at(12.5),
    "endTime": at(14.5),
    "timeToFirstToken": 12.5,
    "level": "DEFAULT",
    "usageDetails": {
        "input": 10,
        "cache_read_input_tokens": 900,
        "cache_creation_input_tokens": 90,
        "output": 101,
        "output_reasoning_tokens": 50,
        "total": 1151,
    },
}
OBSERVATIONS = [
    GENERATION,
    GENERATION | {"startTime": at(1), "completionStartTime": None, "level": "ERROR"},
    GENERATION | {"completionStartTime": None},
    GENERATION | {"completionStartTime": None, "type": "SPAN"},
]
SNAKE_CASE = {"traceId": "trace_id", "startTime": "start_time", "usageDetails": "usage_details"}


@pytest.mark.parametrize(
    ("content", "name"),
    [
        (OBSERVATIONS, "a.jsonl"),
        (OBSERVATIONS, "a.csv"),
        (OBSERVATIONS, "a.parquet"),
        ([{SNAKE_CASE.get(k, k): v for k, v in row.items()} for row in OBSERVATIONS], "blob.json"),
        ({"data": OBSERVATIONS, "meta": {"page": 1}}, "page.json"),
        ({"id": "t", "htmlPath": "/t", "observations": OBSERVATIONS}, "trace.json"),
    ],
)
def test_langfuse(read, content, name):
    loaded = read(content, name)
    assert first(loaded, "due_at", "ttft_ms", "e2e_ms", "itl_ms") == [START_S, 12500, 14500, 20]
    assert first(loaded, *TOKENS) == [1000, 900, 151, 50]
    assert failures(loaded) == [None, "error"]
    assert "Left out 1 of 3 calls" in loaded.warnings[0]
    assert "Left out 1 observation of other types" in loaded.warnings[1]


def test_langfuse_api_with_only_the_group_of_metrics(read):
    row = {name: each for name, each in GENERATION.items() if name != "completionStartTime"}
    row["parentObservationId"] = None
    unstreamed = row | {"timeToFirstToken": 14.5}
    trace = {"traceId": "t", "startTime": at(0), "observations": [row, unstreamed]}
    loaded = read({"traces": [trace]})
    assert (loaded.table["ttft_ms"].tolist(), loaded.guesses) == ([12500], [])


def test_langfuse_counts_no_cached_token_twice(read):
    usage = {"input": 1000, "input_cached_tokens": 900, "output": 5, "total": 1005}
    assert first(read([GENERATION | {"usageDetails": usage}]), *TOKENS[:2]) == [1000, 900]


def test_an_edited_export_names_its_line_and_flags_that_work(read):
    times = {"startTime": "28/05/2026 20:26:40", "completionStartTime": "28/05/2026 20:26:52.5"}
    rows = [{"type": "GENERATION"} | times]
    with pytest.raises(InputError, match="line 2: not as Langfuse writes it") as refusal:
        read(rows, "a.csv")
    renames = dict(re.findall(r"--column (\w+)=(\w+)", str(refusal.value)))
    assert first(read(rows, "a.csv", renames=renames), "ttft_ms") == [12500]


def test_a_spreadsheets_day_numbers_are_not_taken_for_seconds(read):
    days = {"startTime": 46170.5, "completionStartTime": 46170.5002, "endTime": 46170.5003}
    with pytest.raises(InputError, match="is no Unix time"):
        read([GENERATION | days], "a.csv")


@pytest.mark.parametrize("count", ["18,322", "18.322", "18322.0"])
def test_a_count_may_be_grouped(read, count):
    row = GENERATION | {"usageDetails": None, "promptTokens": count}
    assert first(read([row], "a.csv"), "input_tokens") == [18322]


SPEND = {
    "request_id": "a",
    "call_type": "acompletion",
    "api_base": "https://me:secret@example.test/v1?key=secret",
    "startTime": "2026-05-28 20:26:40",
    "completionStartTime": "2026-05-28 20:26:41.250",
    "endTime": "2026-05-28 20:26:43",
    "prompt_tokens": 1000,
    "completion_tokens": 60,
    "status": "success",
    "metadata": {
        "litellm_overhead_time_ms": 700,
        "usage_object": {
            "prompt_tokens_details": {"cached_tokens": 900},
            "completion_tokens_details": {"reasoning_tokens": 20},
        },
    },
}
UNSTREAMED = SPEND | {"completionStartTime": SPEND["endTime"]}
REFUSED = UNSTREAMED | {
    "startTime": SPEND["endTime"],
    "status": "failure",
    "metadata": {"error_information": {"error_code": "429"}},
}


@pytest.mark.parametrize("name", ["a.json", "a.jsonl", "a.csv"])
def test_litellm(read, name):
    loaded = read([SPEND, UNSTREAMED, REFUSED], name)
    assert first(loaded, "ttft_ms", "gateway_ms", *TOKENS) == [1250, 700, 1000, 900, 60, 20]
    assert failures(loaded) == [None, "rate-limit"]
    assert loaded.table.labels("host").commonest() == "example.test"
    assert "Left out 1 of 3 calls" in loaded.warnings[0]


def test_litellm_with_unix_times_and_anthropics_count(read):
    times = {"startTime": START_S, "completionStartTime": START_S + 0.5, "endTime": START_S + 1}
    usage = {"cache_read_input_tokens": 5000, "cache_creation_input_tokens": 100}
    loaded = read({"data": [SPEND | times | {"metadata": {"additional_usage_values": usage}}]})
    assert first(loaded, "ttft_ms", *TOKENS[:2]) == [500, 6100, 5000]


CHAIN = {
    "id": "root",
    "trace_id": "root",
    "run_type": "chain",
    "start_time": at(0),
    "first_token_time": at(3),
    "end_time": at(4),
}
LLM_RUN = CHAIN | {
    "id": "call",
    "run_type": "llm",
    "parent_run_id": "root",
    "start_time": "2026-05-28 20:26:42",
    "prompt_tokens": 1000,
    "completion_tokens": 60,
    "prompt_token_details": {"cache_read": 900},
    "completion_token_details": {"reasoning": 20},
}
FAILED_RUN = LLM_RUN | {"start_time": at(3), "first_token_time": None, "error": "Timeout"}


@pytest.mark.parametrize(
    ("content", "name"),
    [
        ([CHAIN, LLM_RUN, FAILED_RUN], "a.jsonl"),
        ({"runs": [LLM_RUN, FAILED_RUN, CHAIN], "cursors": {}}, "page.json"),
        (CHAIN | {"child_runs": [LLM_RUN, FAILED_RUN]}, "tree.json"),
    ],
)
def test_langsmith_counts_no_wait_twice(read, content, name):
    loaded = read(content, name)
    assert first(loaded, "ttft_ms", *TOKENS) == [1000, 1000, 900, 60, 20]
    assert failures(loaded) == [None, "error"]
    assert "Left out 1 run of other types" in loaded.warnings[0]


def test_langsmith_as_its_tracer_reports_a_run(read):
    usage = {"input_tokens": 1000, "output_tokens": 4, "input_token_details": {"cache_read": 900}}
    call = CHAIN | {"run_type": "llm", "extra": {"metadata": {"usage_metadata": usage}}}
    loaded = read([call, FAILED_RUN | {"error": "RateLimitError('Error code: 429 - wait')"}])
    assert first(loaded, *TOKENS[:3]) == [1000, 900, 4]
    assert failures(loaded) == [None, "rate-limit"]
    assert "first chunk, even an empty one" in loaded.warnings[-1]


def test_langsmith_page_that_opens_with_a_long_prompt(read):
    call = {"name": "chat", "inputs": {"text": "word " * 20_000}} | LLM_RUN
    assert first(read({"runs": [call]}), "ttft_ms") == [1000]


def test_langfuse_fed_by_litellm_is_still_langfuse(read):
    row = GENERATION | {"parentObservationId": None, "metadata": {"call_type": "acompletion"}}
    assert failures(read([row, row | {"level": "ERROR"}])) == [None, "error"]


def test_langsmith_roots_alone_are_the_requests(read):
    assert read([CHAIN]).table["ttft_ms"].tolist() == [3000]


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
@pytest.mark.parametrize(
    "shared",
    [
        {"run_type": "llm"},
        {"call_type": "chat", "end_time": at(1)},
        {"request_id": "a", "trace_id": "t", "completion_start_time": at(0.08)},
        {"model": "m", "created_at": at(0), "done": True},
    ],
)
def test_a_table_that_shares_a_few_headings_stays_a_table(read, shared, name):
    row = shared | {"start_time": at(0), "TTFT (s)": 0.08, "status": "ok"}
    loaded = read([row, row | {"status": "timeout"}], name)
    assert (first(loaded, "ttft_ms"), failures(loaded)) == ([80], [None, "error"])


def test_llmperf(read):
    answer = {
        "error_code": None,
        "error_msg": "",
        "inter_token_latency_s": 3.25,
        "ttft_s": 0.25,
        "end_to_end_latency_s": 3.25,
        "number_output_tokens": 101,
        "number_input_tokens": 500,
    }
    failed = answer | {"ttft_s": 0, "end_to_end_latency_s": 0}
    loaded = read([answer, failed | {"error_code": 429}, failed | {"error_code": -1}])
    assert first(loaded, "ttft_ms", "e2e_ms", "itl_ms", "input_tokens") == [250, 3250, 30, 500]
    assert failures(loaded) == [None, "rate-limit", "error"]


SGLANG_SUMMARY = {
    "backend": "sglang-oai",
    "request_rate": float("inf"),
    "max_concurrency": 4,
    "total_output_tokens_retokenized": 3,
    "mean_ttft_ms": 250,
}


def test_sglang(read):
    details = SGLANG_SUMMARY | {
        "input_lens": [500, 500],
        "output_lens": [3, 0],
        "ttfts": [0.25, 0.0],
        "itls": [[0.02, 0.04], []],
        "errors": ["", ""],
    }
    loaded = read([SGLANG_SUMMARY, details, details | {"request_rate": 8}], "a.jsonl")
    assert first(loaded, "ttft_ms", "e2e_ms", "itl_ms", "concurrency") == [250, 310, 30, 4]
    assert failures(loaded) == [None, "error"] * 2
    assert loaded.table.labels("step").tolist() == ["run 2", "run 2", "run 3", "run 3"]
    assert "Run 3 had both a rate and --max-concurrency" in loaded.warnings[0]
    assert "Left out 1 of 3 runs" in loaded.warnings[1]


def test_sglang_replaying_a_trace_on_a_large_server_with_a_cache_report(read):
    settings = {"dataset_name": "mooncake", "server_info": {"internal_states": ["x" * 70_000]}}
    details = {"ttfts": [0.25], "input_lens": [500], "cached_tokens": [448]}
    loaded = read([settings | SGLANG_SUMMARY | details | {"request_rate": "trace"}], "a.jsonl")
    assert first(loaded, "ttft_ms", *TOKENS[:2]) == [250, 500, 448]
    assert "both a rate and --max-concurrency" in loaded.warnings[0]


def entry(second, status=200, path="/v1/chat/completions", text="", error=None, **more):
    return {
        "startedDateTime": at(second),
        "time": 2000,
        "request": {"method": "POST", "url": f"https://example.test{path}?key=secret"},
        "response": {
            "status": status,
            "content": {"mimeType": "text/event-stream" if status == 200 else "", "text": text},
            "_error": error,
        },
        "timings": {"blocked": 100, "dns": -1, "connect": 50, "ssl": 30, "send": 1, "wait": 400},
        **more,
    }


def har(*entries):
    return {"log": {"creator": {"name": "WebInspector"}, "entries": entries}}


def test_har_says_that_it_times_the_first_byte(read):
    usage = '{"input_tokens": 10, "cache_read_input_tokens": 900, "output_tokens": 1}'
    text = f'data: {{"type": "message_start", "message": {{"usage": {usage}}}}}\n\n'
    loaded = read(
        har(
            entry(0, path="/v1/messages", text=text),
            entry(1, 429),
            entry(2, 0, error="net::ERR_CONNECTION_RESET"),
            entry(3, 0, error="net::ERR_ABORTED"),
            entry(4, 204, path="/analytics"),
        )
    )
    assert first(loaded, "ttft_ms", "connect_ms", "tls_ms", *TOKENS[:2]) == [551, 20, 30, 910, 900]
    assert failures(loaded) == [None, "rate-limit", "error", None]
    assert (loaded.table.flag("hung_up")[3], loaded.table["waited_ms"][3]) == (True, 2000)
    assert "For 1 of 4 requests the HAR file times only the start" in loaded.guesses[0].text


EVENTS = [
    {"time": START_S + seconds, "data": json.dumps({"choices": [{"delta": delta}]})}
    for seconds, delta in [(0.6, {"role": "assistant"}), (1.5, {"content": "Hi"})]
]


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/ask", "/chats/7/completion"])
def test_har_with_timed_events_has_the_first_token(read, path):
    loaded = read(har(entry(0, path=path, _eventSourceMessages=EVENTS)))
    assert (first(loaded, "ttft_ms"), loaded.guesses) == ([1500], [])


def test_har_times_the_first_visible_token_after_thinking(read):
    thought = {"choices": [{"delta": {"reasoning_content": "Hm"}}]}
    events = [{"time": START_S + 0.7, "data": json.dumps(thought)}, EVENTS[1]]
    loaded = read(har(entry(0, _eventSourceMessages=events)))
    assert first(loaded, "ttft_ms", "ttfv_ms") == [700, 1500]


def test_har_counts_the_failures_at_an_applications_own_route(read):
    loaded = read(
        har(
            entry(0, path="/chats/1/ask"),
            entry(1, 429, path="/chats/2/ask"),
            entry(2, -1, path="/chats/0f8fad5b-d9cb-469f/ask", error="net::ERR_EMPTY_RESPONSE"),
            entry(3, path="/chats/1/ask", text='data: {"error": {"message": "Oh"}}\n\n'),
            entry(4, 500, path="/chats/1/title"),
        )
    )
    assert failures(loaded) == [None, "rate-limit", "error", "error"]


def test_har_stream_cancelled_before_a_token_is_a_wait_and_no_first_token(read):
    loaded = read(
        har(
            entry(0, error="net::ERR_ABORTED", _eventSourceMessages=EVENTS),
            entry(0.1, error="net::ERR_ABORTED", _eventSourceMessages=EVENTS[:1]),
        )
    )
    np.testing.assert_allclose(loaded.table["ttft_ms"], [1500, np.nan], atol=0.01)
    np.testing.assert_allclose(loaded.table["waited_ms"], [np.nan, 2000])


def test_har_of_a_chat_that_streams_bare_text(read):
    chat = entry(0, path="/bot")
    chat["request"]["postData"] = {"text": '{"messages": [{"role": "user", "content": "Hi"}]}'}
    chat["response"]["content"]["mimeType"] = "text/plain; charset=utf-8"
    assert first(read(har(chat)), "ttft_ms") == [551]


def logs(*events):
    records = [
        {
            "timeUnixNano": str((START_S + 10 * number) * 10**9),
            "body": {"stringValue": name},
            "attributes": [{"key": k, "value": {"stringValue": str(v)}} for k, v in told.items()],
        }
        for number, (name, told) in enumerate(events)
    ]
    return {"resourceLogs": [{"scopeLogs": [{"logRecords": records}]}]}


def test_otlp_logs(read):
    claude = {"input_tokens": 3, "cache_read_tokens": 900, "cache_creation_tokens": 97}
    codex = {"input_token_count": 1000, "cached_token_count": 900, "ttft_ms": 700}
    loaded = read(
        logs(
            ("claude_code.api_request", claude | {"ttft_ms": 1200, "duration_ms": 3000}),
            ("claude_code.tool_result", {"error": "No such file", "duration_ms": 5}),
            ("claude_code.api_error", {"status_code": 429}),
            ("codex.api_request", {"duration_ms": 80}),
            ("codex.sse_event", codex),
        )
    )
    assert first(loaded, "due_at", "ttft_ms", *TOKENS[:2]) == [START_S - 3, 1200, 1000, 900]
    assert failures(loaded) == [None, "rate-limit", None]
    assert (loaded.table["input_tokens"][2], loaded.warnings) == (1000, [])


LLAMA_LOG = """\
0.10.000.000 I srv  params_from_: Chat format: peg-native
0.10.002.000 I slot launch_slot_: id  0 | task 0 | processing task, is_child = 0
0.10.100.000 I srv  params_from_: Chat format: peg-native
0.10.602.000 I slot print_timing: id  0 | task 0 |
prompt eval time =     500.00 ms /    71 tokens (    7.04 ms per token,   142.00 tokens per second)
       eval time =     100.00 ms /     4 tokens (   25.00 ms per token,    40.00 tokens per second)
0.10.603.000 I slot      release: id  0 | task 0 | stop processing: n_tokens = 74, truncated = 0
0.10.700.000 I slot launch_slot_: id  0 | task 5 | processing task, is_child = 0
0.10.850.000 I slot print_timing: id  0 | task 5 | prompt eval time =      50.00 ms /     7 tokens
0.10.850.000 I slot print_timing: id  0 | task 5 |        eval time =     100.00 ms /     4 tokens
0.10.851.000 I slot      release: id  0 | task 5 | stop processing: n_tokens = 74, truncated = 0
0.20.000.000 I srv  params_from_: Chat format: peg-native
0.20.001.000 I slot launch_slot_: id  0 | task 10 | processing task, is_child = 0
0.20.002.000 E srv    send_error: task id = 10, error: the prompt is too long
0.20.003.000 W srv          stop: cancel task, id_task = 10
1.00.000.000 I srv  params_from_: Chat format: peg-native
1.05.000.000 W srv          stop: cancel task, id_task = 13
"""


def test_llama_servers_log_with_its_queue_and_a_restart(read):
    loaded = read(LLAMA_LOG * 2, "server.log")
    table = loaded.table.where(loaded.table.ok)
    assert table["ttft_ms"].tolist() == pytest.approx([502, 650] * 2)
    assert table["queue_ms"].tolist() == pytest.approx([2, 600] * 2)
    assert table["input_tokens"].tolist() == [71] * 4
    assert table["cached_tokens"].tolist() == [0, 64] * 2
    assert failures(loaded) == [None, None, "error", "abandoned"] * 2
    assert np.nanmax(loaded.table["waited_ms"]) == pytest.approx(5000)
    assert not loaded.guesses


def test_a_log_without_arrivals_says_that_it_lacks_the_queue(read):
    lines = (line.partition(" I ")[2] or line for line in LLAMA_LOG.splitlines()[:11])
    loaded = read("\n".join(lines), "server.log")
    assert loaded.table["ttft_ms"].tolist() == [500, 50]
    assert "only the prefill" in loaded.guesses[0].text


@pytest.mark.parametrize(
    ("content", "verdict", "status"),
    [
        (json.dumps(har(*[entry(0, _eventSourceMessages=EVENTS)] * 10)), "SLO met", 0),
        (json.dumps(har(*[entry(0)] * 10)), "a HAR file times the first byte", 1),
        ("\n".join(LLAMA_LOG.splitlines()[1:2] + LLAMA_LOG.splitlines()[3:7]), "the prefill", 1),
    ],
    ids=["timed events", "first byte", "prefill"],
)
def test_no_gate_passes_on_a_part_of_the_wait(tmp_path, content, verdict, status):
    path = tmp_path / "file"
    path.write_text(content)
    result = CliRunner().invoke(app, ["report", str(path), "--slo", "ttft.p50<5s"])
    gate = " ".join(result.output[result.output.index("SLO m") :].split("\n\n")[0].split())
    assert verdict in gate
    assert result.exit_code == status


def test_running_out_of_memory_gets_a_message(monkeypatch, capsys):
    monkeypatch.setattr("ttft.cli.app.app", lambda **_: bytes(1 << 60))
    with pytest.raises(SystemExit, match="2"):
        run()
    assert "Error: Out of memory" in capsys.readouterr().err


def test_ollamas_answers(read):
    chunk = {"model": "m", "created_at": "2026-05-28T20:26:46.000000001Z", "done": False}
    durations_s = {"total": 6, "load": 4, "prompt_eval": 0.5, "eval": 1}
    last = chunk | {f"{name}_duration": s * 10**9 for name, s in durations_s.items()}
    loaded = read([chunk, last | {"done": True}, {"error": "no such model"}], "a.jsonl")
    assert first(loaded, "due_at", "ttft_ms", "load_ms", "prefill_ms") == [START_S, 5000, 4000, 500]
    assert failures(loaded) == [None, "error"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            {"data": [{"id": "t", "htmlPath": "/t", "observations": ["a"]}]},
            "Langfuse, with no model",
        ),
        (OBSERVATIONS[1:], "Langfuse, with no first-token time.*streamed"),
        ([UNSTREAMED], "LiteLLM, with no first-token time"),
        ([{"startTime": "2026-05-28", "spend": 1, "models": {}}], "LiteLLM.*summarize=false"),
        ([LLM_RUN | {"first_token_time": None}], "LangSmith, with no first-token time"),
        ({"results_ttft_s_mean": 0.2}, "LLMPerf's summary.*_individual_responses.json"),
        (SGLANG_SUMMARY, "SGLang's summary.*--output-details"),
        (har(entry(0, 204, path="/analytics")), "HAR file, with no model call"),
        (har({"request": 7}), "seems a HAR file, but is malformed"),
        (logs(("api_request", {"input_tokens": 5})), "OTLP log, with no first-token time"),
        ({"resourceMetrics": []}, "OTLP metrics"),
        ('# TYPE ttft histogram\nttft_bucket{le="0.1"} 4.0\n', "Prometheus metrics"),
        ("============ Serving Benchmark Result ============\n", "--save-detailed"),
        ('[GIN] 2026/05/28 - 20:26:40 | 200 | 5.6s | ::1 | POST "/api/chat"', "Ollama.*ttft proxy"),
    ],
)
def test_a_file_with_no_first_token_is_named_as_what_it_is(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content)
