"""One conversation, as each chat API would have it."""

import json

from ttft.apis.known import api_named
from ttft.apis.segments import segments_of, with_tools_after_system

CHAT_APIS = ["openai-chat", "openai-responses", "anthropic", "ollama", "gemini"]
WORDS = [
    "orchard",
    "ladder",
    "copper",
    "window",
    "harvest",
    "ledger",
    "signal",
    "meadow",
    "anchor",
    "timber",
    "of",
    "the",
]


def prose(rng, lines, words=12):
    return "\n".join(" ".join(rng.choices(WORDS, k=words)) + "." for _ in range(lines))


def tool(name):
    properties = {"path": {"type": "string"}, "limit": {"type": "integer"}}
    schema = {"type": "object", "properties": properties, "required": ["path", "limit"]}
    return {"name": name, "description": f"The {name} tool. " * 20, "parameters": schema}


def chat_body(api, system, history, tools=()):
    """`history` holds pairs of a kind (user, assistant, call or result) and a text."""
    build = {
        "openai-chat": _openai_chat,
        "ollama": _openai_chat,
        "openai-responses": _responses,
        "anthropic": _anthropic,
        "gemini": _gemini,
    }[api]
    body = build(system, history, list(tools))
    return {name: value for name, value in body.items() if value}


def as_read(body):
    """Roughly as a chat template lays it out."""
    return "".join(f"<{s.role}>{s.text}" for s in with_tools_after_system(segments_of(body)))


def path_of(api):
    api = api_named(api)
    return (api.version or "") + api.path_for("m")


def _openai_chat(system, history, tools):
    def message(kind, text):
        if kind == "call":
            call = {"id": "c", "type": "function", "function": {"name": "read", "arguments": text}}
            return {"role": "assistant", "content": None, "tool_calls": [call]}
        if kind == "result":
            return {"role": "tool", "tool_call_id": "c", "content": text}
        return {"role": kind, "content": text}

    return {
        "model": "m",
        "messages": [{"role": "system", "content": system}, *(message(*each) for each in history)],
        "tools": [{"type": "function", "function": each} for each in tools],
    }


def _responses(system, history, tools):
    def item(kind, text):
        if kind == "call":
            return {"type": "function_call", "call_id": "c", "name": "read", "arguments": text}
        if kind == "result":
            return {"type": "function_call_output", "call_id": "c", "output": text}
        part = {"type": "input_text" if kind == "user" else "output_text", "text": text}
        return {"type": "message", "role": kind, "content": [part]}

    return {
        "model": "m",
        "instructions": system,
        "input": [item(*each) for each in history],
        "tools": [{"type": "function", **each} for each in tools],
    }


def _anthropic(system, history, tools):
    def message(kind, text):
        if kind == "call":
            thinking = {"type": "thinking", "thinking": f"Read {text}", "signature": "signed"}
            call = {"type": "tool_use", "id": "c", "name": "read", "input": {"path": text}}
            return {"role": "assistant", "content": [thinking, call]}
        if kind == "result":
            result = {"type": "tool_result", "tool_use_id": "c", "content": text}
            return {"role": "user", "content": [result]}
        return {"role": kind, "content": text}

    return {
        "model": "m",
        "max_tokens": 9,
        "system": [{"type": "text", "text": system}],
        "messages": [message(*each) for each in history],
        "tools": json.loads(json.dumps(tools).replace('"parameters"', '"input_schema"')),
    }


def _gemini(system, history, tools):
    def content(kind, text):
        part = {
            "call": {"functionCall": {"name": "read", "args": {"path": text}}},
            "result": {"functionResponse": {"name": "read", "response": {"output": text}}},
        }.get(kind, {"text": text})
        return {"role": "model" if kind in ("assistant", "call") else "user", "parts": [part]}

    return {
        "systemInstruction": {"parts": [{"text": system}]},
        "contents": [content(*each) for each in history],
        "tools": [{"functionDeclarations": tools}] if tools else [],
    }
