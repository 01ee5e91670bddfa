"""The results of SGLang's bench_serving: a line for each run, with a list for each figure."""

import math
from collections.abc import Iterator
from itertools import count

from ttft.errors import InputError
from ttft.inputs.formats.file import InputFile, Json
from ttft.inputs.outcomes import failure
from ttft.record.table import Columns

_HINT = "Run the benchmark again with --output-details."  # Its module's name varies by version.


def recognises(file: InputFile) -> bool:
    # A large server's settings fill the head, ahead of any result.
    has_its_settings = file.has_key("server_info") and file.has_key("dataset_name")
    return has_its_settings or file.has_key(
        "total_output_tokens_retokenized", "sharegpt_output_len"
    )


def read(file: InputFile) -> Columns:
    numbers, warnings = count(1), file.run.warnings
    summaries: list[int] = []

    def requests(result: Json) -> Iterator[Json]:
        number = next(numbers)
        if "ttfts" not in result:
            summaries.append(number)
            return
        rate = result.get("request_rate") or math.inf
        if result.get("max_concurrency") and (rate == "trace" or math.isfinite(float(rate))):
            warnings.append(
                f"Run {number} had both a rate and --max-concurrency. SGLang does not record the "
                "time that requests waited behind that cap, so these waits leave it out."
            )
        yield from _requests(result, f"run {number}")

    columns = file.from_json("SGLang's bench_serving", requests)
    if not len(columns.ids):
        raise InputError(f"{file.path} holds only SGLang's summary, and no `ttfts`. {_HINT}")
    if summaries:
        warnings.append(
            f"Left out {len(summaries):,} of {next(numbers) - 1:,} runs, which have only a "
            f"summary. {_HINT}"
        )
    return columns


def _requests(result: Json, step: str) -> Iterator[Json]:
    nothing = [None] * len(result["ttfts"])
    names = ("ttfts", "input_lens", "cached_tokens", "output_lens", "itls", "errors")
    rows = zip(*(result.get(name) or nothing for name in names), strict=True)
    for number, row in enumerate(rows, 1):
        ttft_s, input_tokens, cached_tokens, output_tokens, gaps_s, error = row
        has_failed = bool(error) or not ttft_s  # A refusal's message may be empty.
        yield {
            "id": f"{step}, request {number}",
            "step": step,
            "server_kind": "SGLang" if str(result.get("backend")).startswith("sglang") else None,
            "failure": failure(has_failed),
            "ttft_ms": None if has_failed else 1000 * ttft_s,
            "e2e_ms": None if has_failed or gaps_s is None else 1000 * (ttft_s + sum(gaps_s)),
            "token_gaps_ms": [1000 * gap_s for gap_s in gaps_s or ()],
            "input_tokens": input_tokens,
            "cached_tokens": None if has_failed else cached_tokens,
            "output_tokens": output_tokens,
            "concurrency": result.get("max_concurrency"),
        }
