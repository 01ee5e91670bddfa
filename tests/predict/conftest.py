import json

import pytest

PROFILE = {
    **dict.fromkeys(["context_tokens", "handshake_ms", "prefill_tokens_per_s_interval"]),
    **dict.fromkeys(["shares_prefix_in_flight", "slots", "head_of_line_share", "round_trip_ms"]),
    "server": "ttft serve",
    "model": "m",
    "floor_ms": 10,
    "prefill_tokens_per_s": 1000,
    "prefix_cache": True,
    "parallel_prefills": 1,
    "itl_ms": 10,
    "itl_ms_by_batch": {"5": 14},
    "prefill_fit": {
        "a_ms": 10,
        "b_ms_per_token": 1,
        "c_ms_per_token_squared": 0,
        "longest_prompt_tokens": 4000,
    },
}


@pytest.fixture
def profile(tmp_path):
    """A step takes 9 ms, and 1 ms more for each token in it."""

    def write(**changes):
        (path := tmp_path / "profile.json").write_text(json.dumps(PROFILE | changes))
        return path

    return write
