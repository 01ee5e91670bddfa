"""The results of `vllm bench serve`: one object, with a list for each figure."""

from collections.abc import Iterator

from ttft.inputs.formats.file import InputFile, Json, SummaryOnlyError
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
    rows = zip(result["ttfts"], *(result.get(name) or nothing for name in names), strict=True)
    for ttft_s, start_s, input_tokens, output_tokens, gaps_s, error in rows:
        yield {
            "due_at": start_s or None,  # On a monotonic clock; 0 if it was never sent.
            "model": result.get("model_id"),
            "server_kind": "vLLM" if result.get("backend") == "vllm" else None,
            "failure": failure(error),
            "ttft_ms": None if error else 1000 * ttft_s,
            "e2e_ms": None if error or gaps_s is None else 1000 * (ttft_s + sum(gaps_s)),
            "token_gaps_ms": [1000 * gap_s for gap_s in gaps_s or ()],
            "input_tokens": input_tokens,
            "output_tokens": output_tokens,
        }
