"""The applications of `real_faults`: real clients, used as people use them."""

import json
import os
import random
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ollama
import openai

from benchmarks.servers import LITELLM_KEY
from ttft.workload.text import WORDS

SYSTEM_TOKENS = 520
TURNS = 8
# Some CPU builds of llama.cpp take longer over 45 new tokens than over 75, several times over.
QUESTION_WORDS = (58, 66)
SHORT_ANSWER_TOKENS = 4
LONG_ANSWER_TOKENS = 24


class Chat:
    """One of the vendors' own clients. It times the first tokens that a person waits for."""

    def __init__(self, url, fields):
        self.url = url
        self.fields = fields  # For the body of each request.
        self.random = random.Random(1)
        self.temperature = 0
        self.waits_ms = []

    def words(self, count):
        return " ".join(self.random.choices(WORDS, k=count))

    def ask(self, messages, tokens=SHORT_ANSWER_TOKENS, **options):
        started_s = time.monotonic()
        pieces = filter(None, self.stream(messages, tokens, **options))
        first = next(pieces, "")
        self.waits_ms.append((time.monotonic() - started_s) * 1000)
        return first + "".join(pieces)

    def ask_in_background(self, messages, **options):
        return "".join(filter(None, self.stream(messages, SHORT_ANSWER_TOKENS, **options)))


class OpenAiChat(Chat):
    def __init__(self, url, fields):
        super().__init__(url, fields)
        client = openai.OpenAI(base_url=f"{url}/v1", api_key=LITELLM_KEY, max_retries=5)
        self._create = client.chat.completions.create

    def stream(self, messages, tokens):
        for chunk in self._create(
            model="demo",
            messages=messages,
            max_tokens=tokens,
            temperature=self.temperature,
            stream=True,
            stream_options={"include_usage": True},
            extra_body=self.fields,
        ):
            if chunk.choices:
                yield chunk.choices[0].delta.content


class OllamaChat(Chat):
    def __init__(self, url, fields):
        super().__init__(url, fields)
        self._client = ollama.Client(host=url)

    def stream(self, messages, tokens, model="demo", **options):
        options |= {"num_predict": tokens, "temperature": self.temperature}
        fields = {"options": options} | self.fields
        for chunk in self._client.chat(model=model, messages=messages, stream=True, **fields):
            yield chunk.message.content


def say(role, content):
    return {"role": role, "content": content}


def _story_request(chat):
    """The demo model answers this at length."""
    return say(
        "user", f"Write a long story about: {chat.words(chat.random.randint(*QUESTION_WORDS))}."
    )


def _turns(chat, system_tokens=SYSTEM_TOKENS, turns=TURNS):
    """Yield the history with each new question. The caller appends the answer."""
    history = [say("system", chat.words(system_tokens))]
    for _ in range(turns):
        history.append(_story_request(chat))
        yield history
        time.sleep(chat.random.uniform(0.1, 0.3))


def _answer(chat, history, **options):
    history.append(say("assistant", chat.ask(history, **options)))


def _together(count, user):
    with ThreadPoolExecutor(count) as pool:
        for running in [pool.submit(user) for _ in range(count)]:
            running.result()


def conversation(chat):
    for history in _turns(chat):
        _answer(chat, history)


def long_answers(chat):
    for history in _turns(chat, system_tokens=50, turns=TURNS):
        _answer(chat, history, tokens=LONG_ANSWER_TOKENS)


def timestamped(chat):
    """The system prompt opens with the time."""
    for history in _turns(chat):
        system = say("system", f"The time is {time.strftime('%X')}. {history[0]['content']}")
        history.append(say("assistant", chat.ask([system, *history[1:]])))


def with_pauses(chat):
    """Two answers in three are read for a while."""
    for turn, history in enumerate(_turns(chat)):
        if turn % 3:
            time.sleep(2.5)
        _answer(chat, history)


def with_titles(chat, **title_options):
    """After each answer, a side request names the chat."""
    for history in _turns(chat):
        _answer(chat, history)
        task = f"Name this chat in five words. {history[-2]['content']} {history[-1]['content']}"
        chat.ask_in_background([say("user", task)], **title_options)


def with_titles_by_another_model(chat):
    with_titles(chat, model="small")


def fitted_context(chat):
    """It sizes Ollama's context to each prompt."""
    for history in _turns(chat, system_tokens=200):
        _answer(chat, history, num_ctx=2048 + len(json.dumps(history)))


def pasted_notes(chat):
    """Each question brings 60 more tokens of notes."""
    for history in _turns(chat, system_tokens=200, turns=TURNS):
        history[-1]["content"] += f" Use these notes: {chat.words(60)}"
        _answer(chat, history)


def four_users(chat, tokens=LONG_ANSWER_TOKENS):
    def user():
        for _ in range(3):
            time.sleep(chat.random.uniform(0, 1))
            chat.ask([_story_request(chat)], tokens)

    _together(4, user)


def four_users_with_short_answers(chat):
    four_users(chat, SHORT_ANSWER_TOKENS)


def questions_beside_documents(chat):
    """One user asks short questions. Now and then, another sends a long document."""
    with ThreadPoolExecutor(1) as pool:
        for question in range(18):
            if question % 6 == 3:
                pool.submit(chat.ask, [say("user", f"Summarise this: {chat.words(800)}")])
            time.sleep(chat.random.uniform(0.1, 0.3))
            chat.ask([_story_request(chat)])


def short_conversations(chat):
    """Each is about a document of its own."""
    for _ in range(4):
        for history in _turns(chat, turns=3):
            _answer(chat, history)


def _write_project(chat, folder):
    """Return the functions of a project that is too large for aider's map to hold whole."""
    functions = []
    for module in range(30):
        source = ""
        for _ in range(6):
            name = chat.words(3).replace(" ", "_")
            callee = chat.random.choice(functions or ["print"])
            source += f"def {name}(value):\n    return {callee}(value)\n\n\n"
            functions.append(name)
        (folder / f"module_{module}.py").write_text(source)
    return functions


def aider_questions(chat, program, flags):
    """Each question names other functions, so aider ranks its map of the repository anew."""
    with tempfile.TemporaryDirectory() as home:
        project = Path(home) / "project"
        project.mkdir()
        functions = _write_project(chat, project)
        settings = {
            "name": "openai/demo",
            "use_repo_map": True,
            # An answer that max_tokens cuts short makes aider stop and ask a question.
            "extra_params": {"stop": [" the", ".", "\n"], "max_tokens": 200},
        }
        (Path(home) / ".aider.model.settings.yml").write_text(json.dumps([settings]))
        environment = {
            "PATH": os.environ["PATH"],
            "HOME": home,
            "OPENAI_API_BASE": f"{chat.url}/v1",
            "OPENAI_API_KEY": "none",
            "LITELLM_LOCAL_MODEL_COST_MAP": "True",
        }
        options = {"cwd": project, "env": environment, "check": True, "capture_output": True}
        author = ["-c", "user.name=Demo", "-c", "user.email=demo@example.com"]
        for arguments in (["init"], ["add", "."], [*author, "commit", "-m", "Start"]):
            subprocess.run(["git", *arguments], **options)
        command = [program, "--model", "openai/demo", "--chat-mode", "ask", "--map-tokens", "512"]
        command += ["--no-analytics", "--no-check-update", "--no-show-model-warnings"]
        command += ["--no-show-release-notes", "--no-gitignore", *flags]
        questions = [f"What does {name} do?\n" for name in chat.random.sample(functions, 8)]
        subprocess.run(command, input="".join(questions), text=True, timeout=600, **options)
