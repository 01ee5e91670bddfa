"""A report's charts, and the check that the doctor's agree with its records and its headline."""

from ttft.diagnose.verdicts.doctor import diagnose_probes
from ttft.inputs.records import read_run
from ttft.render.blocks import Charts
from ttft.render.charts import Mark
from ttft.render.doctor import doctor_report
from ttft.units import duration


def charts_in(report):
    return [chart for each in report.blocks if isinstance(each, Charts) for chart in each.build()]


def assert_doctor_charts_agree(path):
    run = read_run(path)
    diagnosis = diagnose_probes(run)

    def recorded_ms(*steps):
        answered = [record for record in run.records if record.ok]
        chosen = [record for record in answered if not steps or record.step in steps]
        return [record.ttfv_ms or record.ttft_ms or record.e2e_ms for record in chosen]

    by_length, by_concurrency, by_cache = charts_in(doctor_report(diagnosis))
    dots_ms = []
    for plot in by_length.plots + by_concurrency.plots:
        if plot.mark is Mark.DOTS:
            dots_ms += plot.ys
        elif plot.mark is Mark.STAR:
            assert duration(plot.ys[0]) in diagnosis.verdict
        else:
            assert "model" in plot.name or "mean" in plot.name
    assert set(recorded_ms("floor", "ladder", "answer")) <= set(dots_ms) <= set(recorded_ms())
    assert any(plot.mark is Mark.STAR for plot in by_length.plots) == diagnosis.has_reference
    for bar in by_cache.plots:
        waits_ms = recorded_ms("cache-prime" if bar.name == "never seen" else "cache-repeat")
        assert min(waits_ms) <= bar.ys[0] <= max(waits_ms)
