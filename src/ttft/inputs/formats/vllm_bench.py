"""The results of `vllm bench serve`: one object, with a list for each figure."""

import math
from collections.abc import Iterator

from ttft.inputs.formats.file import InputFile, Json, SummaryOnlyError, counted_from_due
from ttft.inputs.outcomes import failure
from ttft.record.table import Columns


def recognises(file: InputFile) -> bool:
    return file.has_key("num_prompts", "ttfts", "mean_ttft_ms")


def read(file: InputFile) -> Columns:
    return file.from_json("vllm bench serve", _requests)


def _requests(result: Json) -> Iterator[Json]:
    if "ttfts" not in result:
        raise SummaryOnlyError(
            "holds only vLLM's summary, and no `ttfts` for each request. "
            "Run `vllm bench serve` with --save-result --save-detailed."
        )
    nothing = [None] * len(result["ttfts"])
    names = ("start_times", "input_lens", "output_lens", "itls", "errors")
    # With no rate, all are queued at the start, and a wait in the client is no user's wait.
    is_scheduled = math.isfinite(float(result.get("request_rate") or 0))
    lags_s = result.get("queue_times") if is_scheduled else None
    lists = (result.get(name) or nothing for name in names)
    rows = zip(result["ttfts"], lags_s or nothing, *lists, strict=True)
    for ttft_s, lag_s, start_s, input_tokens, output_tokens, gaps_s, error in rows:
        fields = {
            "due_at": start_s or None,  # On a monotonic clock; 0 if it was never sent.
            "model": result.get("model_id"),
            "server_kind": "vLLM" if result.get("backend") == "vllm" else None,
            "failure": failure(error),
            "ttft_ms": None if error else 1000 * ttft_s,
            "e2e_ms": None if error or gaps_s is None else 1000 * (ttft_s + sum(gaps_s)),
            "token_gaps_ms": [1000 * gap_s for gap_s in gaps_s or ()],
            "input_tokens": input_tokens,
            "output_tokens": output_tokens,
            "concurrency": result.get("max_concurrency"),
        }
        yield counted_from_due(fields, None if start_s == 0 else lag_s)
