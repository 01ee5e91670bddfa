import json

from tests.support.scripted import chat_stream, models, scripted
from ttft.inputs.records import read_run

ROUTES = {"/v1/models": models("m"), "/v1/chat/completions": chat_stream()}
QUIET = ("--warmup", 0, "--out", "run.jsonl")


def test_all_workers_fingerprint_given_prompts_alike(cli, tmp_path):
    system = {"role": "system", "content": "Zebra rules"}
    bodies = [{"messages": [system, {"role": "user", "content": f"Q{n}"}]} for n in range(2)]
    (tmp_path / "bodies.jsonl").write_text("\n".join(map(json.dumps, bodies)))
    load = ("--prompts", "bodies.jsonl", "--requests", 2, "--concurrency", 2, "--workers", 2)
    with scripted(ROUTES) as (url, _):
        cli("bench", url, *load, "--extra-body", '{"logprobs": true}', *QUIET)
    first, second = read_run(tmp_path / "run.jsonl").records
    assert first.traits.features == ["logprobs"]
    assert first.fingerprints[0] == second.fingerprints[0]
    assert first.fingerprints[1] != second.fingerprints[1]
    assert "Zebra" not in (tmp_path / "run.jsonl").read_text()


def test_a_turns_fingerprints_extend_those_of_the_turn_before(cli, tmp_path):
    with scripted(ROUTES) as (url, _):
        cli("bench", url, "--turns", 2, "--requests", 2, "--concurrency", 1, *QUIET)
    first, second, *_ = read_run(tmp_path / "run.jsonl").records
    assert [each.role for each in second.fingerprints[-2:]] == ["assistant", "user"]
    assert second.fingerprints[:-2] == first.fingerprints
