"""A real model calls tools of its own accord, through each API's own client.

python -m benchmarks.serve_tools HuggingFaceTB/SmolLM2-1.7B-Instruct
"""

import json
import sys
from collections import Counter

import anthropic
import ollama
import openai

from tests.support.processes import served

_MOST_REQUESTS, _ANSWER_TOKENS = 3, 48
# Each tool's description and its one argument.
_TOOLS = {
    "order_status": ("Look up where an order is.", "order_id"),
    "phone_number": ("Find a colleague's phone number.", "person"),
    "read_file": ("Read a text file.", "path"),
}
# The question, the tool that answers it, its result, and what the answer must then hold.
_CASES = [
    ("Where is my order A-551?", "order_status", '{"place": "Leeds depot"}', "Leeds"),
    ("What is Maria's phone number?", "phone_number", "555 0134", "0134"),
    ("Which port is set in server.conf?", "read_file", "host=example\nport=7431", "7431"),
    ("Has order 90 been delivered?", "order_status", "Delivered on Tuesday.", "Tuesday"),
]
_FUNCTIONS = [
    {
        "name": name,
        "description": description,
        "parameters": {
            "type": "object",
            "properties": {argument: {"type": "string"}},
            "required": [argument],
        },
    }
    for name, (description, argument) in _TOOLS.items()
]
_CHAT_TOOLS = [{"type": "function", "function": each} for each in _FUNCTIONS]


def chat(url, history, result):
    """Each of these takes one step, and returns the text and the names of the tools called."""
    message = (
        openai.OpenAI(base_url=f"{url}/v1", api_key="none")
        .chat.completions.create(
            model="any",
            messages=history,
            tools=_CHAT_TOOLS,
            temperature=0,
            max_tokens=_ANSWER_TOKENS,
        )
        .choices[0]
        .message
    )
    calls = message.tool_calls or []
    history.append(message)
    history += [{"role": "tool", "tool_call_id": call.id, "content": result} for call in calls]
    return message.content or "", [call.function.name for call in calls]


def responses(url, history, result):
    answer = openai.OpenAI(base_url=f"{url}/v1", api_key="none").responses.create(
        model="any",
        input=history,
        tools=[{"type": "function", **each} for each in _FUNCTIONS],
        temperature=0,
        max_output_tokens=_ANSWER_TOKENS,
    )
    calls = [item for item in answer.output if item.type == "function_call"]
    history += answer.output
    history += [
        {"type": "function_call_output", "call_id": call.call_id, "output": result}
        for call in calls
    ]
    return answer.output_text, [call.name for call in calls]


def messages(url, history, result):
    tools = [
        {"name": f["name"], "description": f["description"], "input_schema": f["parameters"]}
        for f in _FUNCTIONS
    ]
    blocks = (
        anthropic.Anthropic(base_url=url, api_key="none")
        .messages.create(
            model="any",
            messages=history,
            tools=tools,
            max_tokens=_ANSWER_TOKENS,
            extra_body={"temperature": 0},
        )
        .content
    )
    calls = [block for block in blocks if block.type == "tool_use"]
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": result} for call in calls]
    history += [{"role": "assistant", "content": blocks}, {"role": "user", "content": results}]
    return "".join(b.text for b in blocks if b.type == "text"), [call.name for call in calls]


def ollama_chat(url, history, result):
    options = {"temperature": 0, "num_predict": _ANSWER_TOKENS}
    message = ollama.Client(url).chat("any", history, tools=_CHAT_TOOLS, options=options).message
    names = [call.function.name for call in message.tool_calls or []]
    history.append(message)
    history += [{"role": "tool", "tool_name": name, "content": result} for name in names]
    return message.content or "", names


def converse(step, url, question, result):
    history, called = [{"role": "user", "content": question}], []
    for _ in range(_MOST_REQUESTS):
        text, names = step(url, history, result)
        called += names
        if not names:
            break
    return text, called


def main(model):
    right = Counter()
    with served(model) as server:
        for question, tool, result, expected in _CASES:
            for step in (chat, responses, messages, ollama_chat):
                text, called = converse(step, server.root, question, result)
                right[step.__name__] += called == [tool] and expected in text
                print(f"{step.__name__}: {called} {json.dumps(text)}", flush=True)
    print(f"Right, of {len(_CASES)}: {dict(right)}")


if __name__ == "__main__":
    main(sys.argv[1])
