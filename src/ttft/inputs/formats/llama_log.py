"""llama-server's log, alone or inside that of a program which runs it, such as Ollama."""

import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from ttft.inputs.formats.exports import timed_calls
from ttft.inputs.formats.file import Guess, InputFile, Json
from ttft.inputs.outcomes import failure
from ttft.inputs.text import line_blocks
from ttft.record.record import Failure, FailureKind, ServerTimings
from ttft.record.table import Columns

_OWN_LINE = re.compile(
    r"\b(slot +\w+\S*: id +\d+ \| task -?\d|srv +(load_model|update_slots|params_from_): )"
    r"|prompt eval time = +[\d.]+ ms /"
)
_CLOCK = re.compile(r"\b(\d+)\.(\d\d)\.(\d{3})\.(\d{3}) [DIWE] ")  # Minutes since it started.
_TASK = re.compile(r"(?:\| task|task id =|id_task =) (\d+)")
_TIMING = re.compile(r"(prompt )?eval time = +(\d+\.\d+) ms / +(\d+) (?:tokens|runs)")
_PROMPT_TOKENS = re.compile(r"new prompt, .*(?:task\.n_tokens|n_prompt_tokens) = (\d+)")
_HELD_TOKENS = re.compile(r"stop processing: (?:n_tokens|n_past) = (\d+), truncated = (\d)")
_RESTART_S = 1  # Threads write a little out of order. A longer step back is a new process.
_TOKENIZE_S = 0.5  # The most that is allowed from an arrival to the queue.
_HINT = (
    "The server logs a request's times when it completes. To time every request, send them through "
    "`ttft proxy URL --out traffic.jsonl`."
)


@dataclass(slots=True)
class _LoggedTask:
    number: int
    arrived_s: float | None
    launched_s: float | None = None
    cancelled_s: float | None = None
    is_cancelled: bool = False
    has_error: bool = False
    prefill_ms: float | None = None
    decode_ms: float | None = None
    input_tokens: int | None = None
    computed_tokens: int | None = None
    output_tokens: int | None = None
    held_tokens: int | None = None  # In its slot at the end: the prompt, and all output but one.


def recognises(file: InputFile) -> bool:
    is_json = file.head.startswith(("{", "[{", "[\n"))
    return not is_json and bool(_OWN_LINE.search(file.head))


def read(file: InputFile) -> Columns:
    tasks = _tasks(file)
    columns = timed_calls(file, "a log of llama-server", map(_call, tasks), _HINT)
    if any(task.prefill_ms and task.arrived_s is None for task in tasks):
        text = (
            "This log does not tell when requests arrived, so a wait is only the prefill, without "
            "any queue or loading. `ttft proxy` times the whole wait."
        )
        file.guesses.append(Guess(text, "the log times the prefill, not the whole wait"))
    else:
        file.run.warnings.append(
            "A log has no time outside the server. Queue times assume that requests got a slot in "
            "the order of their arrival."
        )
    return columns


def _lines(file: InputFile) -> Iterator[tuple[float, float | None, str]]:
    """Each with when its process started, and the latest time. The clock outlasts restarts."""
    at_s: float | None = None
    started_s = 0.0
    for _, block in line_blocks(file.path):
        for line in block.split("\n"):
            if clock := _CLOCK.search(line):
                since_start_s = 60 * int(clock[1]) + float(f"{clock[2]}.{clock[3]}{clock[4]}")
                if at_s and started_s + since_start_s < at_s - _RESTART_S:
                    started_s = at_s
                at_s = started_s + since_start_s
            yield started_s, at_s, line


def _tasks(file: InputFile) -> list[_LoggedTask]:
    tasks: list[_LoggedTask] = []
    known: dict[tuple[float, int], _LoggedTask] = {}
    arrivals_s: deque[float | None] = deque()  # The line of an arrival names no task.
    task: _LoggedTask | None = None
    for started_s, at_s, line in _lines(file):
        if "Chat format: " in line:
            arrivals_s.append(at_s)
        elif "all slots are idle" in line:
            # Any that still wait were refused before the queue, unless they came just now.
            arrivals_s = deque(s for s in arrivals_s if at_s and s and at_s - s < _TOKENIZE_S)
        if named := _TASK.search(line):
            number, is_launch = int(named[1]), "processing task" in line
            task = known.get((started_s, number))
            if task is None or is_launch:  # A log without a clock shows no restart.
                task = _LoggedTask(number, arrivals_s.popleft() if arrivals_s else None)
                known[started_s, number] = task
                tasks.append(task)
            if is_launch:
                task.launched_s = at_s
        if task:
            _note(task, line, at_s)
    return tasks


def _note(task: _LoggedTask, line: str, at_s: float | None) -> None:
    if timing := _TIMING.search(line):
        if timing[1]:
            task.prefill_ms, task.computed_tokens = float(timing[2]), int(timing[3])
        else:
            task.decode_ms, task.output_tokens = float(timing[2]), int(timing[3])
    elif prompt := _PROMPT_TOKENS.search(line):
        task.input_tokens = int(prompt[1])
    elif held := _HELD_TOKENS.search(line):
        task.held_tokens = int(held[1]) if held[2] == "0" else None
    elif "send_error: " in line:
        task.has_error = True
    elif "cancel task" in line:
        task.is_cancelled, task.cancelled_s = True, at_s


def _call(task: _LoggedTask) -> Json:
    due_at = task.launched_s if task.arrived_s is None else task.arrived_s
    call = {
        "id": f"task {task.number}",
        "due_at": due_at,
        "server_kind": "llama-server",
        "failure": failure(task.has_error),
        "input_tokens": task.input_tokens,
    }
    if task.prefill_ms is None:
        has_answered = task.input_tokens and (task.held_tokens or 0) > task.input_tokens
        if task.is_cancelled and not task.has_error and not has_answered:
            message = "The client hung up, and the log does not show that a token had come."
            call["failure"] = Failure(FailureKind.ABANDONED, message)
            call["waited_ms"] = _between_ms(due_at, task.cancelled_s)
        return call
    input_tokens = task.input_tokens
    if input_tokens is None and task.held_tokens and task.output_tokens:
        input_tokens = task.held_tokens - task.output_tokens + 1
    computed_tokens = task.computed_tokens or 0
    queue_ms = _between_ms(task.arrived_s, task.launched_s)
    ttft_ms = (queue_ms or 0) + task.prefill_ms
    return call | {
        "ttft_ms": ttft_ms,
        "e2e_ms": ttft_ms + (task.decode_ms or 0),
        "server": ServerTimings(
            queue_ms=queue_ms, prefill_ms=task.prefill_ms, decode_ms=task.decode_ms
        ),
        "input_tokens": max(input_tokens or 0, computed_tokens),
        "cached_tokens": max(input_tokens - computed_tokens, 0) if input_tokens else None,
        "output_tokens": task.output_tokens,
    }


def _between_ms(start_s: float | None, end_s: float | None) -> float | None:
    return None if start_s is None or end_s is None else max(1000 * (end_s - start_s), 0)
