import json
import random
import shlex

import pytest

from tests.support.chats import CHAT_APIS, as_read, chat_body, prose
from ttft.diagnose.change import Alteration, Arrangement
from ttft.diagnose.duel import SEARCH_CONFIDENCE, Duel, Pair
from ttft.inputs.scripts import read_script
from ttft.record.record import Record
from ttft.runs.fix.server_copy import telling_line
from ttft.servers.launch import Demand
from ttft.servers.launches import LAUNCHES, read_command
from ttft.workload.script import Script, ScriptLine, salted

ALONE = {
    "concurrency": 1,
    "conversations": 1,
    "longest_tokens": 2000,
    "has_mixed_lengths": False,
    "longest_pause_s": 0,
    "models": 1,
    "body": {},
    "cores": 8,
    "cpus": 16,
    "has_gpu": True,
}


def with_faults_mended(line, inherited=(), **demand):
    server, command = read_command(shlex.split(line), dict(inherited))
    arrangement = Arrangement(command)
    for knob in LAUNCHES[server].knobs(command, Demand(**ALONE | demand)):
        if not knob.is_hunch:
            arrangement = Alteration((knob.remedy, *knob.along_with), "").made_of(arrangement)
    return arrangement.command.line()


@pytest.mark.parametrize(
    ("line", "demand", "mended"),
    [
        ("llama-server -m m.gguf", {}, "llama-server -m m.gguf"),
        (
            "taskset -c 0-7 bin/llama-server --threads=1 --flash_attn off -ub 8 -ctk q4_0 -ngl 4",
            {},
            "taskset -c 0-7 bin/llama-server -ngl 999 -t 8 -fa on",
        ),
        (
            "llama-server --parallel 1 -c 4096 -nocb",
            {"concurrency": 4},
            "llama-server -np 4 -kvu -c 8192",
        ),
        (
            "vllm serve --no-enable-prefix-caching a/b --max_num_seqs 1 --enforce-eager",
            {"concurrency": 4},
            "vllm serve a/b",
        ),
        (
            "env OLLAMA_KEEP_ALIVE=0 OLLAMA_FLASH_ATTENTION=true ollama serve",
            {"conversations": 2},
            "OLLAMA_KEEP_ALIVE=-1 OLLAMA_FLASH_ATTENTION=true OLLAMA_NUM_PARALLEL=2 "
            "OLLAMA_MULTIUSER_CACHE=1 ollama serve",
        ),
        (
            "python3 -m sglang.launch_server --disable-radix-cache --chunked-prefill-size 64",
            {},
            "python3 -m sglang.launch_server",
        ),
        (
            "ttft serve m.gguf --threads 1 --slots 1",
            {"concurrency": 2},
            "ttft serve m.gguf --slots 2",
        ),
    ],
)
def test_a_command_is_changed_by_any_name_of_its_flags(line, demand, mended):
    assert with_faults_mended(line, **demand) == mended


def test_a_flag_overrules_an_inherited_variable():
    mended = with_faults_mended("llama-server", {"LLAMA_ARG_UBATCH": "8", "HOME": "/"})
    assert mended == "LLAMA_ARG_UBATCH=8 llama-server -ub 512"


def test_a_copy_listens_on_loopback_and_deletes_no_blob():
    server, command = read_command(["ollama", "serve"], {"OLLAMA_HOST": "0.0.0.0:9000"})
    variables = LAUNCHES[server].copy_at(command, 5).variables
    assert variables["OLLAMA_HOST"] == "127.0.0.1:5" and variables["OLLAMA_NOPRUNE"] == "1"
    assert LAUNCHES[server].address_of(command) == "localhost:9000"
    server, command = read_command(shlex.split("vllm serve m --host=0.0.0.0 --port 80"), {})
    assert LAUNCHES[server].copy_at(command, 5).arguments == (
        "m",
        "--host",
        "127.0.0.1",
        "--port",
        "5",
    )


def is_kept(rng, gain_share):
    """As the search looks at pairs: after each. The machine drifts, and now and then stalls."""
    duel, speed = Duel(answer_tokens=200), 1.0
    while len(duel.pairs) < 30 and not duel.is_hopeless:
        speed *= rng.lognormvariate(0, 0.1)
        before_ms, after_ms = (
            wait_ms * speed * rng.lognormvariate(0, 0.1) * (2 if rng.random() < 0.03 else 1)
            for wait_ms in (1000, 1000 * (1 - gain_share))
        )
        duel.pairs.append(Pair(before_ms, after_ms, 1, len(duel.pairs)))
        if duel.shows_gain(SEARCH_CONFIDENCE):
            return True
    return False


def test_noise_is_seldom_taken_for_a_gain_and_a_real_one_is_seldom_missed():
    rng = random.Random(0)
    assert sum(is_kept(rng, 0.0) for _ in range(500)) <= 10
    assert sum(is_kept(rng, 0.3) for _ in range(200)) >= 190


def test_one_turn_each_can_not_tell_a_small_gain_from_drift():
    duel = Duel(200, pairs=[Pair(1000, 800 + n, 1, turn=0) for n in range(6)])
    assert not duel.shows_gain(SEARCH_CONFIDENCE)
    duel.pairs += [Pair(800, 810 + n, 1, turn=1) for n in range(6)]
    assert not duel.shows_gain(SEARCH_CONFIDENCE)


def chats(people, turns, has_titles=False):
    rng = random.Random(0)
    histories, rules = [[] for _ in range(people)], [prose(rng, 30) for _ in range(people)]
    for _ in range(turns):
        for history, system in zip(histories, rules, strict=True):
            history.append(("user", prose(rng, 2)))
            yield chat_body("openai-chat", system, history)
            if has_titles:
                yield {"messages": [{"role": "user", "content": f"A title for: {history[-1][1]}"}]}
            history.append(("assistant", "Yes."))


def script_of(bodies, **options):
    return Script.of(list(map(ScriptLine, bodies)), "chats", True, **options)


def counted(lap):
    return "".join("x" if wave.is_counted else "-" for wave in lap)


def test_a_lap_counts_neither_what_fills_the_cache_nor_side_requests():
    two, titled = script_of(chats(2, 10)), script_of(chats(1, 10, has_titles=True))
    assert (counted(two.lap(4)), two.conversations) == ("--xxxx", 2)
    assert (counted(titled.lap(2)), titled.conversations) == ("--x-x", 2)
    assert counted(script_of(chats(1, 10)).lap(2, learning_turns=2)) == "--xx"
    assert counted(script_of(chats(1, 1)).lap(3)) == "x"


def test_one_conversation_at_a_concurrency_is_several_peoples():
    first, second, *_ = script_of(chats(1, 4), concurrency=3).waves
    assert len({cue.line.first_question for cue in first.cues}) == 3
    assert all(b.line.goes_on_from(a.line) for a, b in zip(first.cues, second.cues, strict=True))


@pytest.mark.parametrize("api", CHAT_APIS)
def test_a_lap_is_new_from_its_first_word(api):
    body = chat_body(api, "Be brief.", [("user", "Hi")])
    assert as_read(salted(body, "123")) == as_read(body).replace("Be", "123\nBe")


def test_records_without_prompts_keep_their_lengths_sharing_and_overlap(tmp_path):
    rows = [(0.0, 500, 0), (0.1, 900, 400), (5.0, 600, 400)]
    lines = [
        {"type": "request", "version": 1, "id": str(at_s), "due_at": 1.7e9 + at_s, "ttft_ms": 300}
        | {"e2e_ms": 1000, "input_tokens": tokens, "cached_tokens": cached}
        for at_s, tokens, cached in rows
    ]
    (path := tmp_path / "r.jsonl").write_text("".join(json.dumps(each) + "\n" for each in lines))
    script = read_script(path, None, most_at_once=4)
    words = [line.first_question.split() for line in script.lines]
    assert list(map(len, words)) == [500, 900, 600] and words[1][:400] == words[2][:400]
    assert [len(wave.cues) for wave in script.waves] == [2, 1]
    assert script.longest_pause_s == pytest.approx(3.9) and "--keep-prompts" in script.warnings[0]


@pytest.mark.parametrize(
    "output",
    [
        "0.1 I may fail\n0.00.27 E the cause\n0.00.29 E failed to go on\n0.00.30 E exiting",
        "loading\nthe cause",
    ],
)
def test_a_failed_start_is_told_by_its_cause_and_not_by_what_followed(output):
    assert telling_line(output) == "the cause"


def test_a_price_is_in_doubt_until_slower_answers_come_many_in_a_row():
    def answers(*gaps_ms):
        return [Record(id="", due_at=0, ttft_ms=1, token_gaps_ms=[gap] * 9) for gap in gaps_ms]

    duel = Duel(200)
    duel.add(answers(100, 100, 100), answers(200, 90, 200), turn=0)
    assert duel.price(None) and duel.is_price_in_doubt(None)
    duel.add(answers(*[100] * 5), answers(*[200] * 5), turn=1)
    assert duel.price(None) and not duel.is_price_in_doubt(None)
