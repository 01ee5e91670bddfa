import numpy as np
import pytest

from benchmarks.compare_power import correlated_run, false_verdicts, regressions_caught
from ttft.diagnose.compare import Verdict, compare_series
from ttft.diagnose.fit import fit_with_uncertainty
from ttft.record.file import RecordWriter
from ttft.record.percentiles import Series, t_quantile
from ttft.record.record import Failure, FailureKind, Record
from ttft.record.run import RunInfo, ServerFacts
from ttft.record.stats import non_negative_least_squares
from ttft.record.table import Table
from ttft.record.tabulate import MAX_GAPS, tabulate


def write_run(path, ttfts_ms, failed_every=None, **workload):
    with RecordWriter(path) as writer:
        writer.write(
            RunInfo(
                id=path.stem,
                started_at=0,
                url="u",
                server=ServerFacts(),
                workload=workload,
                is_complete=True,
            )
        )
        for number, ms in enumerate(map(float, ttfts_ms)):
            record = Record(
                id=str(number),
                due_at=number,
                ttft_ms=ms,
                ttfv_ms=ms,
                e2e_ms=ms + 9,
                token_gaps_ms=[9],
            )
            if failed_every and number % failed_every == 1:
                record.failure, record.ttft_ms = Failure(FailureKind.RATE_LIMIT, "slow down"), 1.0
            writer.write(record)
    return path


@pytest.mark.parametrize("correlation", [0, 0.8])
@pytest.mark.parametrize(("share", "z"), [(0.5, 0), (0.95, 1.645)])
def test_intervals_cover_the_truth_despite_correlation(correlation, share, z):
    runs = (correlated_run(np.random.default_rng(seed), correlation, 0.3) for seed in range(200))
    intervals = [Series(run).interval(share) for run in runs]
    assert np.mean([low <= 100 * np.exp(0.3 * z) <= high for low, high in intervals]) >= 0.9
    assert np.median([high / low for low, high in intervals]) < 1.6


def test_verdicts_are_rarely_false_and_catch_a_regression():
    assert false_verdicts(0.7, 0.25) <= 0.05
    assert regressions_caught(0.7, 0.25) >= 0.8


def test_interleaving_cancels_a_drift_that_would_hide_a_change():
    random = np.random.default_rng(1)
    drift = np.exp(0.3 * np.sin(np.linspace(0, 12, 500)))
    before, after = (Series(correlated_run(random, 0, 0.02) * drift * k) for k in (1, 1.15))
    assert compare_series(before, after)["p50"].verdict is Verdict.SAME
    assert compare_series(before, after, is_paired=True)["p50"].verdict is Verdict.WORSE


def test_t_quantiles_match_the_tables():
    assert [t_quantile(0.975, 5), t_quantile(0.99, 20)] == pytest.approx([2.571, 2.528], rel=0.005)


def test_no_fit_without_a_negative_coefficient_is_better():
    """At the optimum, no coefficient can move in an allowed direction and lower the error."""
    random = np.random.default_rng(0)
    for _ in range(500):
        lengths = random.uniform(0, 4, 8)
        design = np.vander(lengths, 3, increasing=True)
        targets = design @ random.normal(0, 1, 3) + random.normal(0, 1, 8)
        found = non_negative_least_squares(design, targets, range(3))
        slopes = design.T @ (design @ found - targets)
        assert found.min() >= 0 and slopes.min() > -1e-8 and abs(slopes @ found) < 1e-8


def test_report_and_diagnose_agree_on_failures(cli, tmp_path):
    path = write_run(tmp_path / "failing.jsonl", range(100, 300), failed_every=5)
    reported, diagnosed = (cli(name, path, "--json").json for name in ("report", "diagnose"))
    assert diagnosed["wait_ms"]["p50"] == pytest.approx(reported["ttft_ms"]["p50"], abs=0.1)
    assert diagnosed["wait_ms"]["p95"] is reported["ttft_ms"]["p95"] is None
    assert not diagnosed["meets_target"]
    assert diagnosed["verdict"].startswith("40 of 200 requests failed.")


def test_the_fit_recovers_a_curve_despite_an_outlier():
    random, lengths = np.random.default_rng(0), [20] * 8 + [100, 250, 500, 800, 1200, 2000] * 2
    samples = [(n, (50 + 2 * n + 0.001 * n * n) * random.normal(1, 0.02)) for n in lengths]
    fitted = fit_with_uncertainty([*samples, (500, 4000)])
    assert fitted.fit.ttft_ms(1600) == pytest.approx(5810, rel=0.05)
    low_ms, high_ms = fitted.prefill_interval_ms(1600)
    assert low_ms < 5760 < high_ms


def test_failures_improve_no_figure_and_pass_no_gate(cli, tmp_path):
    clean = write_run(tmp_path / "clean.jsonl", range(100, 300))
    failing = write_run(tmp_path / "failing.jsonl", range(100, 300), failed_every=5)
    before, after = (cli("report", path, "--json").json for path in (clean, failing))
    assert after["failures"] == {"rate-limit": 40}
    assert after["ttft_ms"]["p50"] > before["ttft_ms"]["p50"] and after["ttft_ms"]["p95"] is None
    assert after["itl_ms"]["p95"] is None and after["requests_per_s"] < before["requests_per_s"]
    assert cli("report", failing, "--slo", "ttft.p50<9s").status == 1
    assert cli("report", failing, "--slo", "ttft.p50<9s,errors<25%").status == 0
    compared = cli("compare", clean, failing, "--fail-if-worse", "50%")
    assert compared.status == 1 and "Worse: failures" in compared.out


def test_compare_gates_and_warns_of_another_workload(cli, tmp_path):
    random = np.random.default_rng(0)
    before = write_run(tmp_path / "a.jsonl", correlated_run(random, 0, 0.05), rate="2")
    after = write_run(tmp_path / "b.jsonl", correlated_run(random, 0, 0.05) * 1.2, rate="4")
    result = cli("compare", before, after, "--json").json
    low, high = result["ttft_ms"]["p50"]["interval_percent"]
    assert result["verdict"] == "worse" and low < 20 < high
    assert "rate 2 against 4" in result["warnings"][0]
    assert [
        cli("compare", before, after, "--fail-if-worse", limit).status for limit in ("10%", "40%")
    ] == [1, 0]
    assert "Better" in cli("compare", after, before).out
    assert cli("compare", before, before, "--json").json["verdict"] == "not distinguishable"


def test_gaps_are_thinned_evenly_in_a_long_run():
    table = Table.of(
        tabulate(Record(id="", due_at=n, token_gaps_ms=[float(n)] * 200) for n in range(5000))
    )
    gaps_ms = table.token_gaps_ms()
    assert len(gaps_ms) <= MAX_GAPS and np.median(gaps_ms) == pytest.approx(2500, rel=0.01)


def test_cache_hits_show_the_attention_that_a_noisy_ladder_hides():
    def true_ms(tokens, cached=0):
        return 50 + 2 * (tokens - cached) + 0.001 * (tokens**2 - cached**2)

    noises = {100: 1.2, 200: 0.9, 400: 1.25, 700: 1.2, 1000: 1.1, 1500: 0.9}
    ladder = [(24, true_ms(24))] * 9 + [(n, true_ms(n) * noise) for n, noise in noises.items()]
    alone = fit_with_uncertainty(ladder).fit
    helped = fit_with_uncertainty(ladder, [(1500, 1125, true_ms(1500, 1125))] * 2).fit
    assert alone.ttft_ms(1500, 1125) < 0.75 * true_ms(1500, 1125)
    assert helped.ttft_ms(1500, 1125) == pytest.approx(true_ms(1500, 1125), rel=0.1)


def test_a_short_drifting_run_that_is_far_slower_is_worse():
    quick = Series(np.array([500.0, 9, 8, 7, 6, 5.5, 5.2, 5]))
    slow = Series(np.linspace(400, 410, 8))
    assert compare_series(quick, slow)["p50"].verdict is Verdict.WORSE
    assert compare_series(slow, quick)["p50"].verdict is Verdict.BETTER
    assert compare_series(quick, Series(np.linspace(10, 20, 8)))["p50"].verdict is Verdict.SAME
