import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ttft.predict import worker
from ttft.predict.machine import Wish, find_machine
from ttft.predict.simulation import simulate
from ttft.schedule.policy import Policy
from ttft.servers.runtime import Setup
from ttft.workload.lengths import Length
from ttft.workload.load import Load

GPU = ("--model", "Llama-3.1-8B", "--hardware", "L40S")


@pytest.fixture
def simulated(cli, profile):
    def run(flags, **changes):
        machine = () if "--hardware" in flags else ("--profile", profile(**changes))
        outcome = cli("simulate", *machine, *flags.split(), "--out", "run.jsonl", "--json")
        assert outcome.status == 0, outcome.err
        return outcome.json

    return run


def write_trace(path, *requests):
    names = ("timestamp", "input_length", "output_length", "hash_ids")
    path.write_text(
        "\n".join(json.dumps(dict(zip(names, each, strict=False))) for each in requests)
    )


def test_a_lone_request_takes_what_the_profile_says(simulated):
    result = simulated("--engine vllm --input-tokens 500 --output-tokens 11 --requests 3")
    assert (result["ttft_ms"]["p50"], result["e2e_ms"]["p50"]) == (510, 610) and result["simulated"]


def test_a_chat_templates_opening_is_cached(simulated):
    assert simulated("--input-tokens 100 --requests 5", template_tokens=30)["ttft_ms"]["p50"] == 80


def test_the_queue_is_that_of_theory(simulated):
    """With Poisson arrivals at half the capacity, M/D/1 waits half a service time on average."""
    simulated("--engine ollama --input-tokens 91 --output-tokens 1 --rate 5 --requests 4000")
    with open("run.jsonl") as file:  # noqa: PTH123
        queues_ms = [r["server"]["queue_ms"] for r in map(json.loads, file) if "ttft_ms" in r]
    assert sum(queues_ms) / 4000 == pytest.approx(50, rel=0.12)


@pytest.mark.parametrize(
    ("flags", "low_ms", "high_ms"),
    [
        ("--engine ttft", 0, 200),
        ("--engine ttft --policy fcfs", 1900, 2300),
        ("--engine vllm --batch-tokens 512 --chunk-tokens 256", 300, 600),
        ("--engine llama-server", 1900, 2100),
        ("--engine ollama", 2900, 3200),
        ("--engine vllm --static", 2900, 3200),
    ],
)
def test_a_short_prompt_behind_a_long_one(simulated, rows, tmp_path, flags, low_ms, high_ms):
    write_trace(tmp_path / "trace.jsonl", (0, 2000, 100), (50, 20, 1))
    simulated(f"--trace trace.jsonl {flags}")
    assert low_ms < rows("run.jsonl")[1]["ttft_ms"] < high_ms


@pytest.mark.parametrize(
    ("flags", "hits"),
    [("--engine ttft", 4), ("--engine llama.cpp", 1), ("--engine vllm --no-prefix-cache", 0)],
)
def test_a_burst_on_one_prefix_and_a_latecomer(simulated, rows, tmp_path, flags, hits):
    write_trace(tmp_path / "t.jsonl", *[(at, 600, 4, [7]) for at in (0, 10, 20, 30, 9000)])
    simulated(f"--trace t.jsonl {flags}")
    assert sum(row["cached_tokens"] >= 512 for row in rows("run.jsonl")) == hits


def test_a_conversation_and_a_users_prompts_reuse_their_prefixes(simulated, rows, tmp_path):
    simulated("--turns 2 --requests 2 --input-tokens 300 --output-tokens 20")
    assert [(r["input_tokens"], r["cached_tokens"]) for r in rows("run.jsonl")] == [
        (300, 0),
        (370, 319),
    ]
    (tmp_path / "prompts.txt").write_text("".join(f"{'Be brief. ' * 200}{n}?\n" for n in range(2)))
    simulated("--prompts prompts.txt --requests 3")
    assert [row["cached_tokens"] > 400 for row in rows("run.jsonl")] == [False, True, False]


def test_a_floor_inside_the_engine_holds_others_up(simulated):
    fit = {"a_ms": 110, "b_ms_per_token": 1, "c_ms_per_token_squared": 0}
    slow = {"prefill_fit": fit | {"longest_prompt_tokens": 4000}}

    def added_ms(flags):
        load = f"--concurrency 4 --requests 4 --output-tokens 1 {flags}"
        outside, inside = (simulated(load, **slow, outside_engine_ms=ms) for ms in (None, 1))
        return inside["ttft_ms"]["p95"] - outside["ttft_ms"]["p95"]

    assert added_ms("--input-tokens 30 --slots 1") == pytest.approx(3 * 100, rel=0.06)
    assert added_ms("--input-tokens 30 --engine llama.cpp") == 0  # They share one step.
    assert added_ms("--input-tokens 3 --engine llama.cpp") == -50


def test_answers_keep_the_pace_measured_at_their_batch_size(simulated):
    def gap_ms(streams):
        load = f"--concurrency {streams} --requests {streams} --input-tokens 5 --output-tokens 50"
        return simulated(load, itl_ms_by_batch={"2": 20, "8": 26})["itl_ms"]["p50"]

    assert [gap_ms(streams) for streams in (1, 2, 5, 8)] == [10, 20, 23, 26]
    assert gap_ms(12) > 26


def test_the_router_beats_round_robin(simulated):
    load = "--replicas 4 --rate 2 --requests 300 --input-tokens 1100 --shared-tokens 1000 "
    load += "--prefix-groups 12 --output-tokens 10 --engine vllm --context 5000 --routing "
    ours, plain = (
        simulated(load + name)["ttft_ms"]["p50"] for name in ("first-token", "round-robin")
    )
    assert ours < plain / 3


def test_separate_pools_spare_answers_and_pay_for_the_move(simulated, rows):
    load = "--engine vllm --rate 0.5 --input-tokens 1000 --output-tokens 100 --requests 60"
    assert simulated(f"{load} --replicas 2 --slo itl.p99.9<9s")["itl_ms"]["p99"] >= 10
    simulated(f"{load} --prefill-workers 1 --decode-workers 1 --transfer-time 40")
    with open("run.jsonl") as file:  # noqa: PTH123
        gaps_ms = [r["token_gaps_ms"] for r in map(json.loads, file) if "ttft_ms" in r]
    assert all(50 <= own[0] < 70 and max(own[1:]) < 20 and len(own) == 99 for own in gaps_ms)
    assert {row["server_transfer_ms"] for row in rows("run.jsonl")} == {40}


def test_a_server_that_prefills_in_parallel_has_no_queue(simulated):
    load, unknown = "--concurrency 8 --input-tokens 500", {"server": "unrecognised server"}
    assert simulated(load, **unknown, parallel_prefills=None)["ttft_ms"]["p95"] == 510
    assert simulated(f"{load} --output-tokens 1", **unknown)["ttft_ms"]["p50"] == 8 * 510


def records_of(load, setup):
    machine, records = find_machine(Wish("L40S", "Qwen3-8B"), 0), []
    simulate(load, machine, setup, records.append)
    return sorted(records, key=lambda record: record.due_at)


def lengths(*texts):
    return [Length.parse(text, "") for text in texts]


def test_taking_many_steps_at_once_changes_next_to_nothing(monkeypatch):
    load = Load(*lengths("100-900", "20-200"), requests=60, rate_per_s=5)
    quick = records_of(load, setup := Setup(policy=Policy.DECODE_FIRST, slots=8, batch_tokens=512))
    monkeypatch.setattr(worker, "MAX_COAST_STEPS", 0)
    assert [r.e2e_ms for r in quick] == pytest.approx(
        [r.e2e_ms for r in records_of(load, setup)], rel=0.02
    )


@settings(max_examples=60)
@given(
    st.builds(
        Setup,
        policy=st.sampled_from(Policy),
        slots=st.integers(1, 6),
        batch_tokens=st.none() | st.integers(8, 300),
        kv_tokens=st.integers(300, 1500),
        chunk_tokens=st.none() | st.integers(8, 100),
        is_static=st.booleans(),
        has_prefix_cache=st.booleans(),
        shares_running=st.booleans(),
        shelf_tokens=st.sampled_from([0, 1000]),
        replicas=st.integers(1, 2),
        prefill_workers=st.integers(0, 2),
    ),
    st.integers(0, 9),
)
def test_every_request_ends_whole_under_any_pressure(setup, seed):
    shape = {"shared_tokens": 100, "prefix_groups": 2, "turns": 2, "seed": seed}
    records = records_of(Load(*lengths("1-300", "1-40"), 24, rate_per_s=50, **shape), setup)
    assert len(records) == 24
    for record in records:
        if record.ok:
            assert len(record.token_gaps_ms) == record.output_tokens - 1
            assert record.ttft_ms + sum(record.token_gaps_ms) == pytest.approx(record.e2e_ms, abs=1)
            assert record.cached_tokens < record.input_tokens
        else:
            assert record.input_tokens + 40 > setup.kv_tokens


def test_other_commands_read_the_records_and_say_that_they_are_simulated(cli):
    for name, replicas in (("one", 1), ("four", 4)):
        cli(
            "simulate",
            *GPU,
            "--rate",
            12,
            "--input-tokens",
            2000,
            "--requests",
            300,
            "--replicas",
            replicas,
            "--out",
            name,
        )
    assert cli("diagnose", "one", "--json").json["findings"][0]["cause"] == "queueing"
    assert cli("compare", "one", "four", "--json").json["verdict"] == "better"
    for command in ("report one", "diagnose one", "compare one four"):
        assert "simulated, not measured" in cli(*command.split()).words


def test_tune_finds_a_setting_that_meets_what_the_start_missed(cli, simulated, profile, tmp_path):
    load = "--engine vllm --rate 0.8 --input-tokens 100-1500 --output-tokens 10 --requests 60"
    flags = f"{load} --slo ttft.p95<2s,itl.p95<300ms"
    result = cli("tune", "--profile", profile(), *flags.split(), "--html", "p.html", "--json").json
    assert result["met"] and not result["start"]["meets"] and "vllm serve" in result["commands"][0]
    best = result["best"]["setup"]
    chunk = f"--chunk-tokens {best['chunk_tokens']}" * bool(best["chunk_tokens"])
    chosen = f"--batch-tokens {best['batch_tokens']} --slots {best['slots']} {chunk}"
    assert simulated(f"{flags} {chosen} --replicas {best['replicas']}")["slo"]["met"]
    assert "Frontier" in (tmp_path / "p.html").read_text()


@pytest.mark.parametrize(("percentile", "meets"), [("p50", True), ("p95", False)])
def test_tune_counts_a_failed_request_as_endless(cli, profile, tmp_path, percentile, meets):
    lengths = [100] * 8 + [5000] * 2  # The last two are too long for the cache.
    write_trace(tmp_path / "t.jsonl", *((1000 * n, size, 5) for n, size in enumerate(lengths)))
    slo = f"ttft.{percentile}<9s,itl.{percentile}<9s,errors<50%"
    flags = f"--engine vllm --trace t.jsonl --context 1000 --slo {slo} --json".split()
    tuned = cli("tune", "--profile", profile(), "--max-workers", 1, *flags).json
    assert tuned["met"] is meets
    assert cli("simulate", "--profile", profile(), *flags).json["slo"]["met"] is meets


@pytest.mark.parametrize(
    ("slo", "binds"), [("ttft.p95<100ms,itl.p95<9s", "ttft"), ("ttft.p95<90s,itl.p95<5ms", "itl")]
)
def test_tune_says_which_target_binds(cli, profile, slo, binds):
    flags = ("--requests", 10, "--output-tokens", 5, "--max-workers", 2, "--slo", slo)
    outcome = cli("tune", "--profile", profile(), *flags, "--json")
    assert (outcome.status, outcome.json["binds"]) == (1, binds)
    assert "binds: at best" in cli("tune", "--profile", profile(), *flags).words


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("simulate --rate 1", "--profile"),
        ("simulate --model Llama-3.1-70B --hardware L4", "does not fit"),
        ("simulate --model Qwen3-8B --hardware L4 --prefill-workers 1", "together"),
        ("simulate --model Qwen3-8B --hardware L4 --requests 2000000", "limit"),
        ("tune --model Qwen3-8B --hardware L4 --slo ttft.p95<1s", "one limit of each kind"),
    ],
)
def test_bad_usage(cli, flags, words):
    outcome = cli(*flags.split())
    assert outcome.status == 2 and words in outcome.words


def test_ttft_serve_is_simulated_with_room_for_an_agent(simulated):
    result = simulated(f"{' '.join(GPU)} --engine ttft --input-tokens 20000 --requests 3")
    assert (result["requests"], result["failed"]) == (3, 0)
