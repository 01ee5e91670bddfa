"""Seeded request bodies."""

from ttft.workload.text import WORDS


def prose(draw, chars):
    return " ".join(draw.choices(WORDS, k=chars // 6 + 2))[:chars].strip() + "."


def chat(system, question, history=(), **fields):
    messages = [
        {"role": "system", "content": system},
        *history,
        {"role": "user", "content": question},
    ]
    return {"model": "m", "messages": messages, **fields}


def conversations(draw, system, count, turns, keep=lambda history: history):
    """Interleaved at random. `system` is a text, or a function of the conversation's number."""
    histories, order = [[] for _ in range(count)], [*range(count)] * turns
    draw.shuffle(order)
    for number in order:
        question, history = prose(draw, 120), histories[number]
        yield chat(system(number) if callable(system) else system, question, keep(history))
        history += [
            {"role": "user", "content": question},
            {"role": "assistant", "content": prose(draw, 400)},
        ]
