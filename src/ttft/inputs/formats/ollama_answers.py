"""Ollama's answers, saved as JSON. The last object of each has the server's own durations."""

from collections.abc import Iterator

from ttft.inputs.formats.exports import calls_in, has_fields, moment_s, names_ttft, timed_calls
from ttft.inputs.formats.file import InputFile, Json
from ttft.inputs.outcomes import failure
from ttft.record.record import ServerTimings
from ttft.record.table import Columns

_NS_A_MS = 1e6
_HINT = "Keep the last object of each answer, which has total_duration and eval_duration."


def recognises(file: InputFile) -> bool:
    is_answer = file.has_key("done") and has_fields(file, "model", "created_at")
    return is_answer and not names_ttft(file)


def read(file: InputFile) -> Columns:
    return timed_calls(file, "a file of Ollama's answers", calls_in(file, "Ollama", _calls), _HINT)


def _calls(answer: Json) -> Iterator[Json]:
    if answer.get("error"):
        yield {"failure": failure(answer["error"])}
    elif answer.get("done") and not answer.get("evalduration"):
        yield {}
    elif answer.get("done"):
        total_ms, decode_ms = _ms(answer["totalduration"]), _ms(answer["evalduration"])
        ended_s = moment_s(answer.get("createdat"))
        yield {
            "due_at": ended_s and ended_s - total_ms / 1000,
            "model": answer.get("model"),
            "server_kind": "Ollama",
            "ttft_ms": total_ms - decode_ms,  # With any wait in its queue.
            "e2e_ms": total_ms,
            "server": ServerTimings(
                load_ms=_ms(answer.get("loadduration") or 0),
                prefill_ms=_ms(answer.get("promptevalduration") or 0),
                decode_ms=decode_ms,
                total_ms=total_ms,
            ),
            "input_tokens": answer.get("promptevalcount"),
            "output_tokens": answer.get("evalcount"),
        }


def _ms(duration_ns: float | str) -> float:
    return float(duration_ns) / _NS_A_MS
