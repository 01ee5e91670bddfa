import random
import threading
import time

import httpx
import openai
import pytest

from tests.support.chats import CHAT_APIS, as_read, chat_body, prose, tool
from tests.support.scripted import models, posted, scripted, sse
from ttft.apis.known import api_named
from ttft.apis.outline import outline_of
from ttft.apis.segments import segments_of
from ttft.mend.names import Mend
from ttft.mend.warming import AnsweredTurn, Learnt, Warming, WarmingPlan
from ttft.mend.work import Work
from ttft.record.record import Record, SideCall
from ttft.schedule.prefix_index import common_length
from ttft.schedule.replica import Outline

RULES, ANSWER = prose(random.Random(0), lines=100), prose(random.Random(1), lines=12)
CHAT = "/v1/chat/completions"


class Slots:
    """Each holds a prompt and its answer, at four characters a token. It answers as llama.cpp."""

    def __init__(self, count=1, thinking="", can_rewind=True, is_llama=True):
        self.count, self.thinking, self.can_rewind = count, thinking, can_rewind
        self.is_llama, self.held = is_llama, []
        self.before = lambda request: None

    def __call__(self, request):
        self.before(request)
        text = as_read(request.body) + "<assistant>"
        shared = [common_length(old, text) for old in self.held]
        if not self.can_rewind:
            shared = [len(old) for old in self.held if text.startswith(old)]
        tokens, cached = len(text) // 4, max(shared, default=0) // 4
        is_capped = request.body.get("max_tokens") == 1
        self.held = [*self.held, text if is_capped else text + self.thinking + ANSWER][
            -self.count :
        ]
        end = {
            "usage": {"prompt_tokens": tokens, "prompt_tokens_details": {"cached_tokens": cached}}
        }
        if self.is_llama:
            end["timings"] = {"prompt_ms": float(tokens - cached)}
        else:
            time.sleep((tokens - cached) / 20_000)
        choice = {"delta": {"content": "a" if is_capped else ANSWER}, "finish_reason": "stop"}
        return (
            200,
            {"Content-Type": "text/event-stream"},
            sse({"choices": [choice], **end}, "[DONE]"),
        )


class Person:
    def __init__(self, running, seen, client):
        self.running, self.seen, self.client = running, seen, client
        self.history = [{"role": "system", "content": RULES}]

    def ask(self, messages, **more):
        stream = self.client.chat.completions.create(
            model="m", messages=messages, stream=True, **more
        )
        return "".join(chunk.choices[0].delta.content for chunk in stream)

    def turn(self, **more):
        self.history.append(
            {"role": "user", "content": f"My question {len(self.history)} is this."}
        )
        self.history.append({"role": "assistant", "content": self.ask(self.history, **more)})

    def title(self):
        self.ask([{"role": "user", "content": f"Name this chat: {self.history[-2]['content']}"}])

    def lines(self, kind):
        return [each for each in self.running.lines if isinstance(each, kind)]

    def read_until_warmed(self, count):
        self.running.wait_for(lambda: len(self.lines(SideCall)) >= count)

    def read(self):
        time.sleep(0.25)


@pytest.fixture
def person(stack, proxy):
    def start(slots, owner="someone", mends=frozenset(Mend), **settings):
        routes = {CHAT: slots, "/v1/models": models("m", owned_by=owner)}
        url, seen = stack.enter_context(scripted(routes))
        running = proxy(url, mends=mends, **settings)
        client = openai.OpenAI(base_url=f"{running.url}/v1", api_key="k", max_retries=0)
        return Person(running, seen, stack.enter_context(client))

    return start


def is_warming(request):
    return "x-ttft-warming" in request.headers


def computed(record):
    return record.input_tokens - record.cached_tokens


def spared(record):
    return {each.name: each.spared_tokens for each in record.mends}


def test_a_healthy_conversation_is_never_warmed(person):
    someone = person(Slots())
    for _ in range(3):
        someone.turn()
        someone.read()
    assert len(someone.seen) == 3


def test_an_answer_that_the_template_changes_is_computed_while_the_person_reads(person):
    someone = person(Slots(thinking="<think>Hm.</think>"))
    for warmings in (0, 1, 2):
        someone.turn()
        someone.read_until_warmed(warmings)
    _, second, third = someone.lines(Record)
    assert computed(second) > 200 and computed(third) < 15
    assert spared(third) == {"warm-ahead": pytest.approx(len(ANSWER) / 4, abs=10)}
    warming = someone.seen[2]
    assert is_warming(warming) and warming.headers["authorization"] == "Bearer k"
    assert someone.lines(SideCall)[0].computed_tokens == pytest.approx(len(ANSWER) / 4, abs=10)


def test_a_model_that_cannot_rewind_is_given_its_last_prompt_instead(person):
    someone = person(Slots(thinking="<think>Hm.</think>", can_rewind=False))
    for warmings in range(5):
        someone.turn()
        someone.read_until_warmed(warmings)
    assert [computed(each) < 300 for each in someone.lines(Record)] == [False] * 3 + [True] * 2


def test_warming_turns_itself_off_where_nothing_is_cached(person):
    slots = Slots()
    slots.before = lambda request: slots.held.clear()
    someone = person(slots)
    for warmings in (0, 1, 2, 2):
        someone.turn()
        someone.read_until_warmed(warmings)
    someone.read()
    assert sum(map(is_warming, someone.seen)) == 2
    assert "warm-ahead is off" in someone.running.said[0]


def test_what_a_title_evicts_is_warmed_again(person):
    someone = person(Slots(), mends=frozenset([Mend.SIDE_REQUESTS]))
    someone.turn()
    someone.title()
    someone.read_until_warmed(1)
    someone.turn()
    first, _, _, second = someone.running.records(4)
    assert computed(second) < 15 and spared(second)["side-requests"] > first.input_tokens


def test_titles_that_evict_nothing_are_soon_left_alone(person):
    someone = person(Slots(count=8))
    for warmings in (1, 2, 2):
        someone.turn()
        someone.title()
        someone.read_until_warmed(warmings)
    someone.read()
    assert sum(map(is_warming, someone.seen)) == 2
    assert "side-requests is off" in someone.running.said[0]


def stalling(slots, when):
    """Returns events: that such a request has come, and that it may go on."""
    has_come, may_go = threading.Event(), threading.Event()

    def before(request):
        if when(request) and not has_come.is_set():
            has_come.set()
            may_go.wait(10)

    slots.before = before
    return has_come, may_go


def is_title(request):
    return as_read(request.body).startswith("<user>Name")


def in_background(work):
    (thread := threading.Thread(target=work)).start()
    return thread


def test_a_title_waits_behind_a_turn(person):
    someone = person(slots := Slots())
    someone.turn()
    has_come, may_go = stalling(slots, lambda request: True)
    turn = in_background(someone.turn)
    assert has_come.wait(10)
    summary = [{"role": "user", "content": "Name this chat."}]
    title = in_background(lambda: someone.ask(summary))
    someone.read()
    assert not any(map(is_title, someone.seen))
    may_go.set()
    turn.join(), title.join()
    someone.read_until_warmed(1)
    assert spared(someone.lines(Record)[2]) == {"side-requests": 0}


def test_a_turn_overtakes_a_title_which_is_then_sent_again(person):
    someone = person(slots := Slots())
    someone.turn()
    someone.title()
    someone.read_until_warmed(1)
    has_come, may_go = stalling(slots, is_title)
    title = in_background(someone.title)
    assert has_come.wait(10)
    someone.turn()
    title.join()
    someone.running.wait_for(lambda: len(someone.lines(Record)) == 4)
    may_go.set()
    assert [(each.ok, each.retries) for each in someone.lines(Record)[2:]] == [(True, 0), (True, 1)]


def test_a_real_request_cancels_warming(person):
    someone = person(slots := Slots())
    has_come, may_go = stalling(slots, is_warming)
    someone.turn()
    someone.title()
    assert has_come.wait(10)
    assert someone.ask([{"role": "user", "content": "Something else"}]) == ANSWER
    assert someone.lines(SideCall)[0].was_cancelled
    may_go.set()


def test_a_turn_lets_its_own_warming_end_lest_it_be_given_another_slot(person):
    someone = person(slots := Slots())
    has_come, may_go = stalling(slots, is_warming)
    someone.turn()
    someone.title()
    assert has_come.wait(10)
    turn = in_background(someone.turn)
    someone.read()
    assert is_warming(someone.seen[-1])
    may_go.set()
    turn.join()
    someone.running.records(4)
    assert computed(someone.lines(Record)[-1]) < 15


def test_a_long_opening_returns_after_another_clients_request(person):
    someone = person(Slots())
    someone.turn()
    body = chat_body("openai-chat", "Be brief.", [("user", "Hello")]) | {"stream": True}
    httpx.post(someone.running.url + CHAT, json=body)
    someone.read_until_warmed(1)
    someone.history[1:] = []
    someone.turn()
    someone.running.records(4)
    assert computed(someone.lines(Record)[-1]) < 15


@pytest.mark.parametrize(
    ("owner", "warms_paid", "warmings"),
    [("openai", False, 0), ("openai", True, 1), ("vllm", False, 1)],
)
def test_an_upstream_that_may_charge_is_warmed_only_if_asked(person, owner, warms_paid, warmings):
    someone = person(Slots(is_llama=False), owner, warms_paid=warms_paid)
    someone.turn(tools=[{"type": "function", "function": tool("read")}])
    someone.title()
    said = someone.running.said
    someone.running.wait_for(lambda: said or someone.lines(SideCall))
    assert len(posted(someone.seen)) == 2 + warmings
    assert warmings or "--warm-paid" in said[0]


def answered(learnt, at_s, computed_tokens, api="openai-chat"):
    body = chat_body(api, RULES, [("user", "Hi")])
    outline, work = Outline([1], [2000.0]), Work(2000, computed_tokens, 1.0, True)
    return AnsweredTurn(
        learnt, api_named(api), "m", body, [], outline, 1990, "Hello", work, at_s, at_s + 1, None
    )


@pytest.mark.parametrize("api", CHAT_APIS)
def test_the_warmed_prompt_is_how_the_next_turn_begins(api):
    body = Warming(Mend.WARM_AHEAD, answered(Learnt(), 0, 0, api), 0).body()
    history = [("user", "Hi"), ("assistant", "Hello"), ("user", ".")]
    assert as_read(body) == as_read(chat_body(api, RULES, history))


def test_a_cache_that_was_seen_to_expire_is_refreshed_in_time_but_not_for_ever():
    plan, learnt = WarmingPlan(set(Mend), print), Learnt()
    for at_s, computed_tokens in [(0, 2000), (100, 10)]:
        plan.on_turn(answered(learnt, at_s, computed_tokens))
        assert plan.next_warming() is None
    plan.on_turn(answered(learnt, 301, 2000))
    pauses_s = []
    while warming := plan.next_warming():
        pauses_s.append(warming.after_idle_s)
        plan.on_warmed(warming, Work(2000, 1, 1.0, True), 0, 0)
    assert pauses_s == [100] * 15
    assert plan.on_turn(answered(learnt, 1800, 10)).spared_tokens == 1990


def test_a_slow_turn_after_a_short_answer_is_no_reason_to_warm():
    """Without cached counts, the work is judged by its time, which is noisy."""
    plan, learnt, history = WarmingPlan(list(Mend), pytest.fail), Learnt(), []
    for turn, computed_tokens in enumerate((3000, 400)):
        history.append(("user", f"Question {turn}"))
        segments = segments_of(body := chat_body("ollama", RULES, history))
        outline = outline_of("", segments)
        work = Work(outline.tokens, min(computed_tokens, outline.tokens), 2.0, is_counted=False)
        api = api_named("ollama")
        plan.on_turn(
            AnsweredTurn(learnt, api, "m", body, segments, outline, 0, "Yes.", work, 0, 0, 0)
        )
        history.append(("assistant", "Yes."))
    assert plan.next_warming() is None
