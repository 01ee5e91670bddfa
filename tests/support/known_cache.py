"""A server with one cache slot, on every chat API, that logs what it had cached of each prompt.

A word or a mark is a token, so tokens are no fixed share of bytes. Its cache holds the last answer
too, and serves whole blocks.
"""

import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.field_server import common_words

ANSWER = "The tide turns at six, and the ferry leaves when it does."
PATHS = {
    "openai-chat": "/v1/chat/completions",
    "openai-responses": "/v1/responses",
    "anthropic": "/v1/messages",
    "gemini": "/v1beta/models/m:generateContent",
    "ollama": "/api/chat",
}


def body_of(api, system, tools, messages):
    """`tools` maps names to descriptions. The messages are a user's and the model's by turns."""
    plain = [{"name": name, "description": text} for name, text in tools.items()]
    roles = ("user", "model" if api == "gemini" else "assistant")
    said = [{"role": roles[n % 2], "content": text} for n, text in enumerate(messages)]
    body = {"model": "m", "stream": False}
    if api == "gemini":
        contents = [{"role": each["role"], "parts": [{"text": each["content"]}]} for each in said]
        body = {"systemInstruction": {"parts": [{"text": system}]}, "contents": contents}
        plain = plain and [{"functionDeclarations": plain}]
    elif api == "anthropic":
        body |= {"system": system, "messages": said, "cache_control": {"type": "ephemeral"}}
    elif api == "openai-responses":
        body |= {"instructions": system, "input": said}
    else:
        body["messages"] = [{"role": "system", "content": system}, *said]
        plain = [{"type": "function", "function": each} for each in plain]
    return body | ({"tools": plain} if plain else {})


def tokens_of(body):
    system = body.get("system") or body.get("instructions") or body.get("systemInstruction")
    messages = body.get("messages") or body.get("input") or body["contents"]
    if not system:
        system, *messages = messages
    texts = [each.get("content") or each["parts"][0]["text"] for each in messages]
    turns = "".join(f"<|start|> {text} <|end|>" for text in texts)
    return _split(f"{json.dumps(system)} {json.dumps(body.get('tools', ''))} {turns} <|start|>")


def _split(text):
    return re.findall(r"\w+|\S", text)


def _answer(api, tokens, cached):
    message = {"role": "assistant", "content": ANSWER}
    if api == "openai-chat":
        usage = {"prompt_tokens": tokens, "prompt_tokens_details": {"cached_tokens": cached}}
        return {"choices": [{"message": message, "finish_reason": "stop"}], "usage": usage}
    if api == "openai-responses":
        usage = {"input_tokens": tokens, "input_tokens_details": {"cached_tokens": cached}}
        output = [{"type": "message", "content": [{"type": "output_text", "text": ANSWER}]}]
        return {"object": "response", "status": "completed", "output": output, "usage": usage}
    if api == "anthropic":
        usage = {"input_tokens": tokens - cached, "cache_read_input_tokens": cached}
        content = [{"type": "text", "text": ANSWER}]
        return {"type": "message", "content": content, "stop_reason": "end_turn", "usage": usage}
    if api == "gemini":
        usage = {"promptTokenCount": tokens, "cachedContentTokenCount": cached}
        candidate = {"content": {"parts": [{"text": ANSWER}]}, "finishReason": "STOP"}
        return {"candidates": [candidate], "usageMetadata": usage}
    counts = {"prompt_eval_count": tokens, "prompt_eval_cached_count": cached}
    return {"message": message, "done": True, **counts}


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_POST(self):
        server = self.server
        tokens = tokens_of(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        cached = min(common_words(server.slot, tokens), len(tokens) - 1)
        cached -= cached % server.block_tokens
        server.slot = tokens + _split(ANSWER)
        server.counts.append((len(tokens), cached))
        api = next(name for name, path in PATHS.items() if path == self.path)
        data = json.dumps(_answer(api, len(tokens), cached)).encode()
        self.send_response_only(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)


@contextmanager
def known_cache(block_tokens):
    """Yields the URL, and a list that gets the tokens of each prompt and those that were cached."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.slot, server.counts, server.block_tokens = [], [], block_tokens
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", server.counts
        finally:
            server.shutdown()
