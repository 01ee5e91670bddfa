"""The doctor's reference workload, from flags and from a user's own requests."""

import bisect
import statistics
from itertools import islice
from pathlib import Path

from ttft.apis.known import output_limit
from ttft.apis.segments import prompt_text
from ttft.apis.tokens import estimate_tokens
from ttft.errors import InputError
from ttft.inputs.logged import read_logged
from ttft.record.run import Reference
from ttft.schedule.prefix_index import common_length

_MAX_BODIES = 20_000


def choose_reference(
    like: Path | None = None,
    *,
    input_tokens: int | None = None,
    shared_tokens: int | None = None,
    output_tokens: int | None = None,
    concurrency: int = 1,
    target_ms: float = 300.0,
) -> Reference:
    """Flags win over the file, and the file over the defaults. The shared share carries over."""
    base = _reference_like(like) if like else Reference()
    input_tokens = input_tokens or base.input_tokens
    if shared_tokens is None:
        shared_tokens = base.shared_tokens * input_tokens // base.input_tokens
    if shared_tokens > input_tokens:
        raise InputError(f"--shared-tokens can't exceed the prompt's {input_tokens:,} tokens.")
    output_tokens = output_tokens or base.output_tokens
    return Reference(input_tokens, shared_tokens, output_tokens, concurrency, target_ms)


def _reference_like(path: Path) -> Reference:
    """Medians of the prompt's length, of its share that an earlier one began with, and the cap."""
    bodies = [each.body for each in islice(read_logged(path, with_times=False), _MAX_BODIES)]
    texts = [prompt_text(body) for body in bodies]
    earlier, shares = [texts[0]], []
    for text in texts[1:]:
        place = bisect.bisect(earlier, text)  # The longest common prefix is a sorted neighbour's.
        neighbours = earlier[max(place - 1, 0) : place + 1]
        shares.append(max(common_length(text, n) for n in neighbours) / max(len(text), 1))
        earlier.insert(place, text)
    input_tokens = max(round(statistics.median(map(estimate_tokens, texts))), 1)
    limits = [limit for limit in map(output_limit, bodies) if limit]
    return Reference(
        input_tokens,
        round(input_tokens * statistics.median(shares or [0.0])),
        round(statistics.median(limits or [Reference().output_tokens])),
    )
