"""LLMPerf's individual responses: a list with an object for each request."""

from collections.abc import Iterator

from ttft.errors import InputError
from ttft.inputs.formats.exports import calls_in, count_of, has_fields, timed_calls
from ttft.inputs.formats.file import InputFile, Json
from ttft.inputs.outcomes import failure
from ttft.record.table import Columns


def recognises(file: InputFile) -> bool:
    is_listed = file.has_key("ttft_s") and has_fields(file, "error_code", "number_input_tokens")
    return is_listed or file.has_key("results_ttft_s_mean", "results_ttft_s_quantiles_p50")


def read(file: InputFile) -> Columns:
    if not file.has_key("ttft_s"):
        raise InputError(
            f"{file.path} holds only LLMPerf's summary. Give the file that was written beside it, "
            "whose name ends in _individual_responses.json."
        )
    calls = calls_in(file, "LLMPerf", _calls)
    return timed_calls(file, "a result of LLMPerf", calls, "Their answers held no text.")


def _calls(row: Json) -> Iterator[Json]:
    """Its inter_token_latency_s is not read, as that includes the wait for the first token."""
    code = row["errorcode"]  # An HTTP status, a negative code of its own, or the server's word.
    status = int(code) if isinstance(code, int | float) and code > 0 else None
    yield {
        "failure": failure(code is not None or row.get("errormsg"), status),
        "ttft_ms": 1000 * float(row["ttfts"] or 0) or None,
        "e2e_ms": 1000 * float(row.get("endtoendlatencys") or 0) or None,
        "input_tokens": count_of(row.get("numberinputtokens")),
        "output_tokens": count_of(row.get("numberoutputtokens")) if code is None else None,
    }
