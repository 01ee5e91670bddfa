import json
import random
import statistics
from itertools import islice, pairwise

import pytest

from ttft.errors import InputError
from ttft.inputs.prompts import read_prompts
from ttft.inputs.reference import choose_reference
from ttft.inputs.traces import read_trace
from ttft.workload.arrivals import Arrivals, due_times_s
from ttft.workload.lengths import Length
from ttft.workload.text import FreshText

AZURE = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
MOONCAKE = '{"timestamp": 0, "input_length": 9, "output_length": 1}\n'


def saved(tmp_path, name, text):
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return tmp_path / name


def prompts(path, max_turns=1):
    return [job.turns for job in read_prompts(path, Length.parse("200", ""), False, max_turns)]


@pytest.mark.parametrize(
    "text",
    [
        AZURE + "2023-11-16 18:17:03.9799600,4808,10\n2023-11-16 18:17:05.4799600,31,8\n",
        "\ufeffMy trace\r\n\r\ntimestamp;Context Tokens;generated_tokens\r\n16.11.2023 "
        "18:17:03,5;4.808;10\r\n;;\r\n16.11.2023 18:17:05;31;8",
        AZURE + '"Nov 16, 2023 6:17:03.5 PM","4,808",10.0\n11/16/2023 18:17:05,31,8\n',
        AZURE.replace(",", "\t") + "1700158625000\t31\t8\n1700158623500\t4808\t10\n",
        (AZURE + "2023-11-16T19:17:03.5+01:00,4808,10\n2023-11-16T18:17:05Z,31,8\n").encode(
            "utf-16"
        ),
    ],
)
def test_a_trace_as_people_save_it(tmp_path, text):
    jobs = read_trace(saved(tmp_path, "trace.csv", text), 1, 1)
    found = [(job.due_s, job.turns[0].input_tokens, job.turns[0].output_tokens) for job in jobs]
    assert found == [(0, 4808, 10), (1.5, 31, 8)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (AZURE + "0,1,1\n1,many,1\n", "line 3: the input length"),
        (AZURE + "0,1,1\n\n1,5,-1\n", "line 4: the output length"),
        (AZURE + "2024-01-01 10:00,1,1\nsoon,1,1\n", "line 3: 'soon' is not a date"),
        (AZURE + "01/02/2024 10:00,1,1\n02/02/2024 10:00,1,1\n", "day or the month first"),
        (AZURE + "0,1,000,1\n", "line 2: more cells than the 3 headings"),
        ("a,b\n1,2\n", "no header row"),
        (AZURE, "no request"),
        (MOONCAKE + '{"timestamp": 1, "input_length": 9\n' + MOONCAKE, "line 2: not valid JSON"),
        (MOONCAKE + '{"timestamp": 1, "input_length": 9}', "line 2: output_length is missing"),
        (MOONCAKE.replace("}", ', "hash_ids": 3}'), "line 1: hash_ids"),
        (MOONCAKE + "[" * 100_000, "line 2: nested too deeply"),
    ],
)
def test_a_malformed_trace_names_line_and_cause(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read_trace(saved(tmp_path, "trace", text), 1, 1)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "\ufeffcafé, or tea?\r\n\r\nwhy\r\n"),
        ("a.txt", "café, or tea?\nwhy".encode("cp1252")),
        ("a.csv", 'id;Prompt\n1;"café, or tea?"\n2;why\n'),
        ("a.csv", "prompt\ncafé, or tea?\nwhy\n"),
        ("a.jsonl", '{"prompt": "café, or tea?"}\n"why"\n'),
        ("a.json", '[\n {"text": "café, or tea?"},\n {"question": "why"}\n]'),
    ],
)
def test_prompts_in_each_format(tmp_path, name, text):
    assert [turns[0].text for turns in prompts(saved(tmp_path, name, text))] == [
        "café, or tea?",
        "why",
    ]


def test_sharegpt_keeps_its_turns_and_answer_lengths(tmp_path):
    said = [
        ("gpt", "hello"),
        ("human", "one"),
        ("gpt", "x" * 40),
        ("human", "two"),
        ("human", "three"),
    ]
    dump = [
        {"conversations": []},
        {"conversations": [{"from": who, "value": text} for who, text in said]},
    ]
    (turns,) = prompts(saved(tmp_path, "a.json", json.dumps(dump)), max_turns=2)
    assert [(turn.text, turn.output_tokens) for turn in turns] == [("one", 10), ("two", 200)]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.jsonl", '{"prompt": "a"}\n{"colour": 1}', "line 2: not a request body"),
        ("a.csv", 'prompt,max_tokens\n"a\nb",1\nc,lots\n', "line 4: the output length"),
        ("a.csv", 'prompt\na\n"never closed\n', "line 3: not valid CSV"),
        ("a.txt", "PK\0\0", "not a text file"),
        ("a.txt", " \n", "no prompts"),
    ],
)
def test_a_malformed_prompt_file_names_line_and_cause(tmp_path, name, text, message):
    with pytest.raises(InputError, match=message):
        prompts(saved(tmp_path, name, text))


def test_the_reference_follows_the_users_bodies(tmp_path):
    image = {"type": "image_url", "image_url": {"url": "data:" + "A" * 9000}}
    bodies = [
        {
            "system": "s" * 3000,
            "messages": [{"content": [{"text": f"{n}" * 1000}, image]}],
            "max_tokens": 64,
        }
        for n in range(5)
    ]
    reference = choose_reference(saved(tmp_path, "a.json", json.dumps(bodies)), concurrency=3)
    # An image counts as the 4 tokens of its placeholder, whatever its size.
    assert (reference.input_tokens, reference.shared_tokens) == (1004, 750)
    assert (reference.output_tokens, reference.concurrency) == (64, 3)


@pytest.mark.parametrize(("arrivals", "variation"), [("constant", 0), ("poisson", 1), ("gamma", 2)])
def test_arrivals_have_their_rate_and_burstiness(arrivals, variation):
    times_s = islice(due_times_s(Arrivals(arrivals), 2.0, (10, 10), 5, random.Random(0)), 20_000)
    gaps_s = [later - earlier for earlier, later in pairwise(times_s)]
    assert statistics.fmean(gaps_s) == pytest.approx(0.1, rel=0.05)
    assert statistics.stdev(gaps_s) * 10 == pytest.approx(variation, abs=0.1)


def test_a_ramp_sends_the_integral_of_its_rate():
    times_s = list(islice(due_times_s(Arrivals.CONSTANT, 1, (10, 30), 10, random.Random(0)), 231))
    assert [times_s[75], times_s[200], times_s[230]] == pytest.approx([5, 10, 11])


@pytest.mark.parametrize("text", ["500", "400-600", "normal:500:50", "lognormal:500:0.5"])
def test_length_distributions(text):
    source = random.Random(0)
    lengths = [Length.parse(text, "").draw(source) for _ in range(2000)]
    assert statistics.median(lengths) == pytest.approx(500, rel=0.04)
    assert (len(set(lengths)) == 1) == (text == "500")


def test_a_shorter_block_begins_a_longer_one():
    whole = FreshText(shared_seed=1).block(7, 40).split()
    for count in range(40):
        assert FreshText(shared_seed=1).block(7, count).split() == whole[:count]
