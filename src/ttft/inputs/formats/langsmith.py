"""LangSmith's runs: as its client lists them, pages of its API, or a bulk export."""

import re
from collections.abc import Iterator

from ttft.inputs.formats.exports import (
    calls_in,
    count_of,
    has_fields,
    instants,
    names_ttft,
    object_in,
    timed_calls,
)
from ttft.inputs.formats.file import InputFile, Json
from ttft.inputs.outcomes import failure
from ttft.record.table import Columns
from ttft.units import counted

_HINT = (
    'List runs with run_type="llm". Only a streamed call has the first_token_time that ttft needs.'
)
_STATUS = re.compile(r"Error code: (\d{3})\b")  # In the errors of OpenAI's and Anthropic's clients.
# A run's inputs come before its type, so a long prompt may fill the head.
_PAGE_OPENING = re.compile(r'\{\s*"runs":\s*\[\s*\{\s*"name":\s*"[^"]*",\s*"inputs":')


def recognises(file: InputFile) -> bool:
    if _PAGE_OPENING.match(file.head) and not names_ttft(file):
        return True
    if not has_fields(file, "run_type", "start_time"):
        return False
    has_its_types = bool(re.search(r"\b(llm|chain)\b", file.head))
    return has_fields(file, "dotted_order") or (has_its_types and not names_ttft(file))


def read(file: InputFile) -> Columns:
    columns = timed_calls(file, "an export of LangSmith", _calls(file), _HINT)
    file.run.warnings.append(
        "LangSmith times a stream's first chunk, even an empty one. If the server sends that ahead "
        "of its first token, these waits are too short. `ttft proxy` times the token."
    )
    return columns


def _calls(file: InputFile) -> Iterator[Json]:
    """A trace's model calls, or its root if the file has none of them."""
    roots: dict[object, Json] = {}
    traces_with_calls: set[object] = set()
    others = 0

    def calls_of(run: Json) -> Iterator[Json]:
        nonlocal others
        if "runtype" not in run:  # A page.
            return
        trace = run.get("traceid") or run.get("parentrunid") or run.get("id")
        if str(run["runtype"]).strip().lower() == "llm":
            traces_with_calls.add(trace)
            yield _timed(run) | _usage(run)
            return
        others += 1
        if not run.get("parentrunid") and not run.get("childruns"):
            roots[trace or others] = _timed(run)  # Its tokens are those of all its calls.

    yield from calls_in(
        file, "LangSmith", calls_of, lists=("runs", "childruns"), first_token="first_token_time"
    )
    alone = [root for trace, root in roots.items() if trace not in traces_with_calls]
    yield from alone
    if left_out := others - len(alone):
        file.run.warnings.append(
            f"Left out {counted(left_out, 'run')} of other types than llm. A model call's wait has "
            "none of the retrieval or other work before it. To count that, give only the root runs."
        )


def _timed(run: Json) -> Json:
    events = run["events"] if isinstance(run.get("events"), list) else []
    tokens_at = (event["time"] for event in events if event.get("name") == "new_token")
    first_token = run.get("firsttokentime") or next(tokens_at, None)
    options = object_in(run, "extra", "invocation_params")
    model = object_in(run, "extra", "metadata").get("ls_model_name")
    status = _STATUS.search(str(run.get("error")))
    has_failed = run.get("error") or run.get("status") == "error"
    return instants(run["starttime"], first_token, run.get("endtime")) | {
        "id": run.get("id"),
        "model": model or options.get("model") or options.get("model_name"),
        "failure": failure(has_failed, int(status[1]) if status else None),
    }


def _usage(run: Json) -> Json:
    """LangSmith's input includes the cached tokens. It has 0 for a count that it was not told."""
    sent = object_in(run, "extra", "metadata", "usage_metadata")  # As its tracer reports them.
    inputs = object_in(run, "prompttokendetails") or object_in(sent, "input_token_details")
    outputs = object_in(run, "completiontokendetails") or object_in(sent, "output_token_details")
    return {
        "input_tokens": count_of(run.get("prompttokens")) or sent.get("input_tokens"),
        "output_tokens": count_of(run.get("completiontokens")) or sent.get("output_tokens"),
        "cached_tokens": inputs.get("cache_read"),
        "reasoning_tokens": outputs.get("reasoning"),
    }
