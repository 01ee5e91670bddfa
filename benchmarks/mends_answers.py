"""Does a small model answer as well once `--mend` has moved the text that changes?

    python -m benchmarks.mends_answers --gguf SMOLLM2_360M [--seed N] [--conversations N]

The same requests go to `ttft serve` directly and through the proxy. Their history holds the
answers that were right at the time, so neither side is led astray by its own earlier mistakes.
"""

import argparse
import random
import re
from collections import Counter
from typing import NamedTuple

import openai

from benchmarks import servers
from benchmarks.real_faults_apps import say
from tests.support.processes import proxied

_COLOURS = "red green blue yellow purple orange pink brown black white silver gold".split()  # noqa: SIM905
_CITIES = "Paris Lima Oslo Cairo Tokyo Delhi Rome Quito Seoul Dublin Vienna Lagos".split()  # noqa: SIM905
_NAMES = (  # noqa: SIM905
    "Alice Boris Carla David Elena Farid Grace Henry Irene James Karen Louis Maria Nadia Oscar "
    "Peter Rosa Simon Tina Victor Wendy Yusuf Zoe Bruno Clara Diego Emma Felix Hanna Ivan"
).split()
_LISTED_PEOPLE = 18  # Just enough for a message that is kept as it first was.
_ANSWER_TOKENS = 20
MOVED, CHANGED, REST = "in the moved text", "changed since it was answered", "in the rest"


class Fact(NamedTuple):
    question: str
    sentence: str  # With {} for the value.
    value: str

    @property
    def told(self):
        return self.sentence.format(self.value)


class Turn(NamedTuple):
    opening: list
    kind: str
    fact: Fact


def _number(rng):
    return str(rng.randint(100, 999))


def _status(rng, earlier=()):
    """Each value differs from its last."""
    used = {fact.value for fact in earlier}

    def other(values):
        return rng.choice([value for value in values if value not in used])

    time = f"{rng.randint(10, 12)}:{rng.randint(10, 59)}"
    return [
        Fact("What is the current time?", "The current time is {}.", time),
        Fact("Which city is the truck in?", "The truck is in {}.", other(_CITIES)),
        Fact("What colour is the alert light?", "The alert light is {}.", other(_COLOURS)),
    ]


def status_block(rng):
    """Three lines at the top of the system prompt change on every turn."""
    rest = [
        Fact("Who is the manager?", "The manager is {}.", rng.choice(_NAMES)),
        Fact("What is the door code?", "The door code is {}.", _number(rng)),
        Fact("How many shelves are there?", "There are {} shelves.", _number(rng)),
        Fact("What colour are the uniforms?", "The uniforms are {}.", rng.choice(_COLOURS)),
        Fact("Where is the head office?", "The head office is in {}.", rng.choice(_CITIES)),
    ]
    rules = (
        "You are the assistant of a warehouse. Answer the staff's questions from what you are "
        "told, in one short sentence. Be polite, and do not make anything up.\n"
    ) + "\n".join(fact.told for fact in rest)
    order, status = rng.sample(range(3), k=3), ()
    rng.shuffle(rest)
    for kind, number in [
        (MOVED, 0),
        (REST, 0),
        (MOVED, 1),
        (CHANGED, 0),
        (REST, 1),
        (MOVED, 2),
        (CHANGED, 1),
    ]:
        status = _status(rng, status)
        opening = [say("system", "\n".join(fact.told for fact in status) + f"\n\n{rules}")]
        yield Turn(opening, kind, rest[number] if kind == REST else status[order[number]])


def directory(rng):
    """A long user message, as a repository's map is. On every turn one of its entries changes."""

    def entry(name):
        return Fact(f"Which room is {name} in?", f"{name} is in room {{}}.", _number(rng))

    names = rng.sample(_NAMES, k=_LISTED_PEOPLE)
    facts = {name: entry(name) for name in names}
    asked = rng.sample(names, k=5)
    spare = [name for name in names if name not in asked]
    for kind, number in [
        (REST, 0),
        (MOVED, 1),
        (REST, 2),
        (CHANGED, 0),
        (MOVED, 3),
        (REST, 4),
        (CHANGED, 1),
    ]:
        mover = spare.pop() if kind == REST else asked[number]
        facts[mover] = entry(mover)
        lines = [f"{facts[name].told} Visitors should knock before they enter." for name in names]
        opening = [
            say("system", "Answer from the staff directory, in one short sentence."),
            say("user", "Here is the staff directory.\n" + "\n".join(lines)),
            say("assistant", "Ok."),
        ]
        yield Turn(opening, kind, facts[asked[number]])


def answers(turns, url, key):
    """A key of its own keeps each conversation from learning from the last."""
    create = openai.OpenAI(base_url=f"{url}/v1", api_key=key).chat.completions.create
    history = []
    for turn in turns:
        history.append(say("user", turn.fact.question))
        chunks = create(
            model="demo",
            messages=turn.opening + history,
            max_tokens=_ANSWER_TOKENS,
            temperature=0,
            stream=True,
        )
        yield "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices)
        history.append(say("assistant", turn.fact.told))


def is_right(answer, fact):
    return bool(re.search(rf"\b{fact.value}\b", answer, re.IGNORECASE))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gguf", required=True)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--conversations", type=int, default=4, help="of each form")
    options = parser.parse_args()

    rng, asked, right = random.Random(options.seed), Counter(), Counter()
    with (
        servers.ttft_serve(options.gguf) as url,
        proxied(url, "--mend-only", "changing-text", "--quiet", "--out", "/dev/null") as proxy,
    ):
        for number in range(options.conversations):
            for form in (status_block, directory):
                turns = list(form(rng))
                for side, address in (("without", url), ("with", proxy.url)):
                    given = list(answers(turns, address, f"{form.__name__}-{number}"))
                    # No first turn is mended.
                    for turn, answer in zip(turns[1:], given[1:], strict=True):
                        row = (form.__name__, turn.kind)
                        asked[row, side] += 1
                        right[row, side] += is_right(answer, turn.fact)
                        if not is_right(answer, turn.fact):
                            print(f"Wrong {side}: {answer!r} for {turn.fact.told!r}", flush=True)
    print("| form | the answer is | questions | right without | right with |")
    for row in sorted({row for row, _ in asked}):
        figures = (asked[row, "with"], right[row, "without"], right[row, "with"])
        print(f"| {' | '.join(map(str, row + figures))} |")


if __name__ == "__main__":
    main()
