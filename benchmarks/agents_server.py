"""A stand-in for a model behind a coding agent. It scripts tool calls, and its cache is known.

It speaks OpenAI's chat and Responses. It serves one request at a time, and each of its slots keeps
one prompt, as llama-server's do. It sleeps for each token that is not cached.
"""

import json
import re
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass
from difflib import SequenceMatcher

from tests.support import field_server

MODEL = field_server.MODEL
FILES = 40  # In the repository that the agents work in.
_FLOOR_S = 0.02
_TOKEN_S = 0.0001
_CALLS_PER_QUESTION = 3
_LEAST_SHARE_FOR_A_SLOT = 0.1
_TOKEN = re.compile(r" ?[^\W\d_]{1,8}|\d{1,3}| ?[^\w\s]{1,2}|\s+|_")  # Not ttft's own estimate.
_QUESTION = re.compile(r"Question (\d+):")
_DELEGATED = "Delegated task: count the modules."
_AIDER_OPENINGS = ("Act as an expert software", "Act as an expert code")


def module_name(number):
    return f"module_{number % FILES:02}.py"


@dataclass(frozen=True)
class Prompt:
    tools: list
    messages: list  # Of (role, text).

    @classmethod
    def of(cls, body):
        items = body.get("messages") or body.get("input") or []
        opening = [("system", body["instructions"])] if body.get("instructions") else []
        messages = [(each.get("role") or each["type"], _text_of(each)) for each in items]
        return cls(body.get("tools") or [], opening + messages)

    @property
    def lines(self):
        """Tools come after the first message, as in most chat templates."""
        parts = [f"<{role}>\n{text}\n" for role, text in self.messages]
        parts[1:1] = [json.dumps(tool) + "\n" for tool in self.tools]
        return "".join(parts).splitlines(keepends=True)

    @property
    def tool_names(self):
        return {tool.get("function", tool).get("name") for tool in self.tools}

    @property
    def question(self):
        """The number of the person's latest question, and how many tool results follow it."""
        results = 0
        for role, text in reversed(self.messages):
            if role == "user" and (numbers := _QUESTION.findall(text)):
                return int(numbers[-1]), results
            results += role in ("tool", "function_call_output")
        return None, results

    @property
    def kind(self):
        if any(role == "user" and _DELEGATED in text for role, text in self.messages[:3]):
            return "delegated"
        if self.tools or self.messages[0][1].startswith(_AIDER_OPENINGS):
            return "main"
        return "side"


def _text_of(item):
    content = item.get("content") or item.get("output") or ""
    if isinstance(content, list):
        content = "".join(part.get("text", "") for part in content)
    calls = [each["function"] for each in item.get("tool_calls") or ()]
    if item.get("type") == "function_call":
        calls = [item]
    return content + "".join(f"\n{call['name']} {call['arguments']}" for call in calls)


def _tokens(lines):
    return [token for line in lines for token in _TOKEN.findall(line)]


def _repeated_tokens(old_lines, new_lines):
    """Those on lines that the earlier prompt had too."""
    blocks = SequenceMatcher(None, old_lines, new_lines, autojunk=False).get_matching_blocks()
    return sum(len(_tokens(new_lines[block.b : block.b + block.size])) for block in blocks)


def _scripted_call(prompt):
    """A tool's name and arguments, or None if it is time to answer."""
    number, results = prompt.question
    if prompt.kind == "side" or results >= _CALLS_PER_QUESTION:
        return None
    if number == 2 and results == 1 and "task" in prompt.tool_names:
        return "task", {"description": "Count", "prompt": _DELEGATED, "subagent_type": "explore"}
    calls = shell_calls(f"cat {module_name((number or 0) * _CALLS_PER_QUESTION + results)}")
    return next((call for call in calls.values() if call[0] in prompt.tool_names), None)


def shell_calls(command):
    """For each agent that has a shell, its tool's name and arguments."""
    return {
        "opencode": ("bash", {"command": command, "description": "Read a module"}),
        "qwen_code": ("run_shell_command", {"command": command, "is_background": False}),
        "codex": ("exec_command", {"cmd": command}),
    }


def _scripted_text(prompt):
    number, _ = prompt.question
    if prompt.kind == "side":
        return "Explain the modules"
    if "Add a comment" in prompt.messages[-1][1] and number is not None:
        name = module_name(number)
        edit = f'<<<<<<< SEARCH\n"""Part {number}."""\n=======\n"""Part {number}."""\n# Seen.\n'
        return f"{name}\n```python\n{edit}>>>>>>> REPLACE\n```\n"
    return f"About question {number}: " + "each step adds its weight to the total. " * 8


class Handler(field_server.Handler):
    def do_POST(self):
        arrived_at = time.time()
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if not self.path.endswith(("/chat/completions", "/responses")):
            return self.send_whole(404, {})
        prompt = Prompt.of(body)
        with self.server.busy:
            truth = self.prefill(prompt, arrived_at)
            truth["asks_usage"] = "stream_options" in body
            self.server.truths.append(truth)
            if self.path.endswith("/responses"):
                self.send_events(_response_events(prompt, truth))
            elif body.get("stream"):
                self.send_events(_chat_events(prompt, truth), ending="data: [DONE]\n\n")
            else:
                message, reason = _chat_message(prompt, truth)
                choices = [{"index": 0, "message": message, "finish_reason": reason}]
                self.send_whole(200, {"choices": choices, "usage": _chat_usage(truth)})

    def prefill(self, prompt, arrived_at):
        server, started_at = self.server, time.time()
        lines = prompt.lines
        tokens = _tokens(lines)
        shared = [field_server.common_words(held, tokens) for held in server.slots]
        is_alike = max(shared) >= _LEAST_SHARE_FOR_A_SLOT * len(tokens)
        slot = shared.index(max(shared)) if is_alike else 0  # The first is the longest unused.
        del server.slots[slot]
        server.slots.append(tokens)

        cached_tokens = shared[slot]
        earlier = server.latest_lines.get(prompt.kind, [])
        server.latest_lines[prompt.kind] = lines
        recomputed_tokens = max(_repeated_tokens(earlier, lines) - cached_tokens, 0)
        ready_at = started_at + _FLOOR_S + (len(tokens) - cached_tokens) * _TOKEN_S
        time.sleep(max(ready_at - time.time(), 0))
        return {
            "number": len(server.truths) + 1,
            "arrived_at": arrived_at,
            "user_agent": self.headers["User-Agent"],
            "kind": prompt.kind,
            "input_tokens": len(tokens),
            "cached_tokens": cached_tokens,
            "recomputed_tokens": recomputed_tokens,
            "new_tokens": len(tokens) - cached_tokens - recomputed_tokens,
            "unchanged_prefix_tokens": field_server.common_words(_tokens(earlier), tokens),
            "queue_ms": round((started_at - arrived_at) * 1000, 1),
            "wait_ms": round((time.time() - arrived_at) * 1000, 1),
        }

    def send_header(self, name, value):
        if name == "Content-Length":
            super().send_header("Content-Type", "application/json")
        super().send_header(name, value)

    def send_events(self, events, ending=""):
        self.send_response_only(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for event in events:
            name = f"event: {event['type']}\n" if "type" in event else ""
            self.send_chunk(f"{name}data: {json.dumps(event)}\n\n")
            time.sleep(self.server.faults.gap_s)
        if ending:
            self.send_chunk(ending)
        self.send_chunk("")


def _pieces(text):
    return re.findall(r"\s*\S+\s*", text)


def _chat_usage(truth):
    return {
        "prompt_tokens": truth["input_tokens"],
        "completion_tokens": 20,
        "total_tokens": truth["input_tokens"] + 20,
        "prompt_tokens_details": {"cached_tokens": truth["cached_tokens"]},
    }


def _chat_message(prompt, truth):
    if not (call := _scripted_call(prompt)):
        return {"role": "assistant", "content": _scripted_text(prompt)}, "stop"
    function = {"name": call[0], "arguments": json.dumps(call[1])}
    made = {"index": 0, "id": f"call_{truth['number']}", "type": "function", "function": function}
    return {"role": "assistant", "tool_calls": [made]}, "tool_calls"


def _chat_events(prompt, truth):
    frame = {"id": f"chat_{truth['number']}", "object": "chat.completion.chunk", "model": MODEL}
    message, reason = _chat_message(prompt, truth)
    deltas = [message | {"content": piece} for piece in _pieces(message.get("content", ""))]
    for delta in deltas or [message]:
        yield frame | {"choices": [{"index": 0, "delta": delta}]}
    yield frame | {"choices": [{"index": 0, "delta": {}, "finish_reason": reason}]}
    if truth["asks_usage"]:
        yield frame | {"choices": [], "usage": _chat_usage(truth)}


def _response_events(prompt, truth):
    number = truth["number"]
    place = {"item_id": f"item_{number}", "output_index": 0, "content_index": 0}
    if call := _scripted_call(prompt):
        begun = {"type": "function_call", "call_id": f"call_{number}", "name": call[0]}
        begun["arguments"] = ""
        item = begun | {"arguments": json.dumps(call[1])}
        delta_type, text = "response.function_call_arguments.delta", item["arguments"]
    else:
        delta_type, text = "response.output_text.delta", _scripted_text(prompt)
        begun = {"type": "message", "role": "assistant", "content": []}
        item = begun | {"content": [{"type": "output_text", "text": text}]}
    named = {"id": place["item_id"]}
    response = {"id": f"response_{number}", "model": MODEL}
    usage = {
        "input_tokens": truth["input_tokens"],
        "input_tokens_details": {"cached_tokens": truth["cached_tokens"]},
        "output_tokens": 20,
        "total_tokens": truth["input_tokens"] + 20,
    }
    yield {"type": "response.created", "response": response}
    yield {"type": "response.output_item.added", "output_index": 0, "item": begun | named}
    for piece in _pieces(text):
        yield {"type": delta_type, "delta": piece} | place
    yield {"type": "response.output_item.done", "output_index": 0, "item": item | named}
    ended = response | {"status": "completed", "output": [item | named], "usage": usage}
    yield {"type": "response.completed", "response": ended}


@contextmanager
def agents_server(slots):
    """Yields the URL, and the list of what was true of each request."""
    with field_server.Server(("127.0.0.1", 0), Handler) as server:
        server.faults, server.seen = field_server.Faults(), []
        server.busy, server.slots = threading.Lock(), [[] for _ in range(slots)]
        server.truths, server.latest_lines = [], {}
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", server.truths
        finally:
            server.shutdown()
