import shlex

import pytest

LOAD = ("--engine", "ollama", "--input-tokens", 91, "--output-tokens", 1, "--requests", 600)


def ranges_at(cli, profile, rate):
    """A request takes 100 ms, and the server takes one at a time."""
    return cli("simulate", "--profile", profile(), *LOAD, "--rate", rate, "--json").json


def test_an_idle_servers_range_is_that_of_its_steps(cli, profile):
    result = ranges_at(cli, profile, rate=0.1)
    least, most = result["step_time_range"]
    assert result["ttft_range_ms"]["p50"] == pytest.approx([100 * least, 100 * most], rel=0.02)
    assert least < 1 < most and result["saturates_at"] is None


def test_a_queue_widens_the_range(cli, profile):
    result = ranges_at(cli, profile, rate=6)
    (low_ms, high_ms), (least, most) = result["ttft_range_ms"]["p95"], result["step_time_range"]
    assert low_ms < result["ttft_ms"]["p95"] < high_ms
    assert high_ms / low_ms > 2 * most / least


@pytest.mark.parametrize(("rate", "end"), [(8.5, "slow"), (20, "fast")])
def test_near_saturation_the_range_has_no_upper_bound(cli, profile, rate, end):
    result = ranges_at(cli, profile, rate)
    assert result["saturates_at"] == end and result["ttft_range_ms"]["p50"][1] is None


def test_tune_says_when_its_advice_needs_luck_and_what_does_not(cli, profile):
    slo = "ttft.p95<450ms,itl.p95<100ms"
    load = (*LOAD[:4], "--output-tokens", 2, "--requests", 300, "--rate", 5)
    result = cli("tune", "--profile", profile(), *load, "--slo", slo, "--json").json
    assert result["best"]["meets"] and "slow" not in result["best"]["slo_met_at"]
    assert result["safe"]["ttft_range_ms"][1] < 450
    words = shlex.split(result["fix_commands"][0]["command"])
    assert words[:2] == ["ttft", "fix"] and words[words.index("--slo") + 1] == slo
    assert words[-2:] == ["ollama", "serve"]
