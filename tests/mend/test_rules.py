"""The rules that hold for every mend, over random conversations, edits, users and credentials."""

import copy
import json
import random
import re

import pytest

from tests.support.chats import CHAT_APIS, as_read, chat_body, prose, tool
from ttft.apis.known import api_named
from ttft.apis.segments import segments_of
from ttft.mend.differences import differences
from ttft.mend.mender import Mender
from ttft.mend.names import Mend
from ttft.servers.known import UNKNOWN

OWNED = re.compile(r"user(\d+)x(\d+)")
SUPERSEDING = re.compile(r"is now only this:\]|is now empty\.\]|has changed\.\]")


class Person:
    """All that is theirs carries their number. Twins ask alike, and get the same answers."""

    def __init__(self, number, rng, opening, is_twin):
        self.number, self.rng, self.is_twin, self.count = number, rng, is_twin, 0
        self.key = rng.choice(["key-a", "key-b"])
        self.rules = list(opening)
        self.clock = self.line("Time:")
        self.status = [self.line(name) for name in ("Branch:", "Open:", "Mode:")]
        self.map = [self.entry() for _ in range(30)] if rng.random() < 0.5 else []
        self.tools = [tool(name) for name in ("read", "write", "list", "search")]
        self.history = []
        self.habits = rng.sample(EDITS, k=rng.randint(1, 4))

    def line(self, label):
        self.count += 1
        return f"{label} user{self.number}x{self.count} ."

    def entry(self):
        return self.line("file") + "\n" + self.line("  defines")

    def words(self, kind):
        return f"{kind} {len(self.history)}" if self.is_twin else self.line(kind)

    def tick(self):
        self.clock = self.line("Time:")

    def change_status(self):
        if self.status:
            self.status[self.rng.randrange(len(self.status))] = self.line("Note:")

    def grant(self):
        self.status.append(self.line("Permission"))

    def withdraw(self):
        lines = self.rng.choice([self.status, self.rules, self.map])
        if lines:
            lines.pop(self.rng.randrange(len(lines)))

    def edit_a_rule(self):
        self.rules[self.rng.randrange(len(self.rules))] = self.line("Rule")

    def change_the_map(self):
        if self.map:
            self.map[self.rng.randrange(len(self.map))] = self.entry()

    def shuffle_tools(self):
        self.rng.shuffle(self.tools)
        self.tools[0] = dict(reversed(self.tools[0].items()))

    def branch(self):
        del self.history[2 * self.rng.randint(0, len(self.history) // 2) :]

    def prune(self):
        del self.history[:2]

    def next_body(self, api):
        if self.history:
            calls = self.rng.random() < 0.4 and not self.is_twin
            self.history.append(("call" if calls else "assistant", self.words("Answer")))
        for habit in self.habits:
            if self.rng.random() < 0.6:
                habit(self)
        follows_call = self.history and self.history[-1][0] == "call"
        self.history.append(("result" if follows_call else "user", self.words("Question")))
        system = "\n\n".join(
            [self.clock, "\n".join(self.rules), "\n".join(self.status), "Be kind."]
        )
        context = [("user", "\n\n".join(self.map)), ("assistant", "Ok.")] if self.map else []
        return chat_body(api, system, context + self.history, self.tools)


EDITS = [Person.tick, Person.change_status, Person.grant, Person.withdraw, Person.edit_a_rule]
EDITS += [Person.change_the_map, Person.shuffle_tools, Person.branch, Person.prune, Person.tick]


def texts_of(body, *roles):
    return [each.text for each in segments_of(body) if each.role in roles]


def lines_of(body, *roles):
    return {line for text in texts_of(body, *roles) for line in text.splitlines()} - {""}


def definitions(body):
    tools = body["tools"][0].get("functionDeclarations") or body["tools"]
    return sorted(json.dumps(each, sort_keys=True) for each in tools)


def check_rules(person, asked, sent):
    assert lines_of(asked, "system", "user") <= lines_of(sent, "system", "user")
    assert {number for number, _ in OWNED.findall(as_read(sent))} == {str(person.number)}
    for line in lines_of(sent, "system") - lines_of(asked, "system"):
        assert re.fullmatch(r"\[Part \d+ is given later\.\]", line)
    assert texts_of(sent, "assistant", "result") == texts_of(asked, "assistant", "result")
    assert definitions(sent) == definitions(asked)

    text = as_read(sent)
    for line in lines_of(sent, "user") - lines_of(asked, "system", "user"):
        if OWNED.search(line) and not line.startswith("["):  # Withdrawn, and so taken back.
            assert SUPERSEDING.search(text, text.index(line)), line


@pytest.mark.parametrize("seed", range(40))
def test_the_rules_hold(seed):
    rng, api = random.Random(seed), CHAT_APIS[seed % len(CHAT_APIS)]
    opening = prose(rng, lines=40).splitlines()
    people = [Person(number, rng, opening, is_twin=seed % 2 == 0) for number in range(4)]
    mender, rewritten = Mender(list(Mend)), 0
    for _ in range(50):
        person = rng.choice(people)
        asked = person.next_body(api)
        untouched = copy.deepcopy(asked)
        mended = mender.mend(api_named(api), asked, "m", person.key, UNKNOWN)
        assert json.dumps(asked) == json.dumps(untouched)
        check_rules(person, asked, mended.body)
        rewritten += mended.is_rewritten
    assert rewritten


@pytest.mark.parametrize("seed", range(5))
def test_differences_turn_the_old_text_into_the_new(seed):
    rng = random.Random(seed)
    pieces = ["a", "bb", "\n", "\n\n", ". ", " ", "x" * 70, "word " * 120]
    for _ in range(300):
        old = rng.choices(pieces, k=rng.randint(0, 30))
        new = [rng.choice([piece] * 6 + ["", piece + rng.choice(pieces)]) for piece in old]
        old, new = "".join(old), "".join(new)
        built, at = "", 0
        for each in differences(old, new, by_paragraph=rng.random() < 0.3):
            assert at <= each.old_start <= each.old_end
            built += old[at : each.old_start] + new[each.new_start : each.new_end]
            at = each.old_end
        assert built + old[at:] == new
