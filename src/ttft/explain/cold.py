"""Telling which requests met a server that was still starting."""

import statistics

from ttft.explain.doctor.evidence import cold_start
from ttft.explain.doctor.samples import Samples
from ttft.explain.fit import fit_prefill
from ttft.record.record import Record
from ttft.record.run import Run, Step

# A warm Ollama reports up to a few hundred milliseconds of "loading" on every request.
_LOAD_MS = 500.0
_SLOWER_BY = 2.0
_SLOWER_BY_MS = 100.0


def mark_cold(run: Run) -> None:
    """Sets `cold`. It takes later requests to tell, so the file can't already say."""
    if run.info and run.info.examination:
        _mark_doctors_first(run.records)
        return
    answered = [record for record in run.records if record.ok and record.ttft_ms is not None]
    loads_ms = [record.server.load_ms or 0.0 for record in answered if record.server]
    for record in answered:
        if record.server and (record.server.load_ms or 0.0) > _LOAD_MS + min(loads_ms):
            record.cold = True
    if not answered:
        return
    first = answered[0]
    ready_at = first.due_at + (first.ttft_ms or 0.0) / 1000
    # Requests that overlap the first may have been served warm; they count if they were quick.
    overlapping = [record for record in answered if record.due_at < ready_at - 1e-4]
    later = answered[len(overlapping) :]
    others = later if len(later) >= 3 else answered[1:]
    if len(others) < 2:
        return
    waits_ms = sorted(map(_wait_ms, others))
    # A longer prompt is slower without being cold.
    usual_tokens = statistics.median(record.input_tokens or 1 for record in others)
    usual_ms = max(_SLOWER_BY * statistics.median(waits_ms), waits_ms[len(waits_ms) * 9 // 10])

    def is_slow(record: Record) -> bool:
        length_factor = max((record.input_tokens or 1) / usual_tokens, 1.0)
        return _wait_ms(record) > usual_ms * length_factor + _SLOWER_BY_MS

    if is_slow(first):
        for record in filter(is_slow, overlapping):
            record.cold = True


def _wait_ms(record: Record) -> float:
    return (record.ttft_ms or 0.0) - (record.send_lag_ms or 0.0)


def _mark_doctors_first(records: list[Record]) -> None:
    samples = Samples(records)
    for first in samples.of(Step.FIRST):
        extra = cold_start(samples, fit_prefill(samples.uncached()))
        first.cold = first.cold or (extra is not None and extra.is_significant)
