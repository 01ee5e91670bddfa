"""The conversations of `mends`, and the chat templates that they need. Each yields after a turn."""

import json
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count

from benchmarks.real_faults_apps import LONG_ANSWER_TOKENS, QUESTION_WORDS, say

OPENING_TOKENS = 3000
_TOOLS = 8
_TOOL_WORDS = 280  # With their schemas and the instructions, they fill the opening.
_INSTRUCTION_TOKENS = 300
_THOUGHT_OUT_ANSWER_TOKENS = 300

# SmolLM2's own template shows no tools, and it does not think. These are ChatML, as its own is.
# As in Qwen3's, an answer follows a block of thinking, which is dropped at the next question.
_THINKING = "<think>\n\n</think>\n\n"


def jinja_template(drops_thinking):
    thinking = json.dumps(_THINKING if drops_thinking else "")
    return (
        "{% for message in messages %}{{ '<|im_start|>' + message.role + '\\n' }}"
        f"{{% if loop.last and message.role == 'assistant' %}}{{{{ {thinking} }}}}{{% endif %}}"
        "{{ message.content }}"
        "{% if loop.first and tools %}"
        "{% for tool in tools %}{{ '\\n' }}{{ tool | tojson }}{% endfor %}"
        "{% endif %}{{ '<|im_end|>\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}"
        f"{{{{ '<|im_start|>assistant\\n' + {thinking} }}}}{{% endif %}}"
    )


def go_template(drops_thinking):
    thinking = _THINKING if drops_thinking else ""
    return (
        "{{ range $index, $_ := .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}"
        "{{ if eq $index 0 }}{{ range $.Tools }}\n{{ json . }}{{ end }}{{ end }}"
        f"<|im_end|>\n{{{{ end }}}}<|im_start|>assistant\n{thinking}"
    )


def _turns(chat, system_tokens=OPENING_TOKENS):
    """Yield the history with each new question. The caller appends the answer."""
    history = [say("system", chat.words(system_tokens))]
    while True:
        topic = chat.words(chat.random.randint(*QUESTION_WORDS))
        history.append(say("user", f"Write a long story about: {topic}."))
        yield history


def _answer(chat, history, first_line="", tokens=LONG_ANSWER_TOKENS, **options):
    system = say("system", first_line + history[0]["content"])
    history.append(say("assistant", chat.ask([system, *history[1:]], tokens, **options)))


def healthy(chat):
    for history in _turns(chat):
        yield _answer(chat, history)


def clock(chat):
    """As if each turn took a person 41 s."""
    for history, now_s in zip(_turns(chat), count(1_700_000_000, 41), strict=False):
        yield _answer(chat, history, f"The time is {time.ctime(now_s)}.\n")


def nonce(chat):
    for history in _turns(chat):
        yield _answer(chat, history, f"x-request-id: {chat.random.getrandbits(64):x}\n")


def shuffled_tools(chat):
    schema = {"type": "object", "properties": {"path": {"type": "string"}}}
    functions = [
        {"name": f"tool_{number}", "description": chat.words(_TOOL_WORDS), "parameters": schema}
        for number in range(_TOOLS)
    ]
    for history in _turns(chat, _INSTRUCTION_TOKENS):
        chat.random.shuffle(functions)
        chat.fields["tools"] = [{"type": "function", "function": each} for each in functions]
        yield _answer(chat, history)


def fitted_context(chat):
    for history in _turns(chat):
        yield _answer(chat, history, num_ctx=1024 + len(json.dumps(history)) // 4)


def titles(chat):
    for history in _turns(chat):
        _answer(chat, history)
        task = f"Name this chat in five words. {history[-2]['content']} {history[-1]['content']}"
        yield chat.ask_in_background([say("user", task)])


def long_answers(chat):
    chat.temperature = 2  # Or a model with few layers repeats itself, which Ollama cuts short.
    for history in _turns(chat):
        yield _answer(chat, history, tokens=_THOUGHT_OUT_ANSWER_TOKENS)


@dataclass(frozen=True)
class Case:
    converse: Callable
    target_ratio: float
    servers: tuple = ("llama-server", "ollama")
    pause_s: float = 0.0
    drops_thinking: bool = False


CASES = {
    "clock": Case(clock, 10),
    "nonce": Case(nonce, 10),
    "tools": Case(shuffled_tools, 10),
    "num-ctx": Case(fitted_context, 10, servers=("ollama",)),
    "side-requests": Case(titles, 3, pause_s=12),
    "thinking": Case(long_answers, 3, pause_s=4, drops_thinking=True),
    "healthy": Case(healthy, 0.98),
}
