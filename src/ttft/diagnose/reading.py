"""What the reading of a file leaves open, for a verdict to say and a gate to refuse."""

from ttft.diagnose.figures import series_of, warm
from ttft.inputs.sources import Loaded
from ttft.record.slo import Slo
from ttft.record.table import Table
from ttft.units import counted


def caveats(loaded: Loaded) -> list[str]:
    """Sentences for the verdict."""
    found = [guess.text for guess in loaded.guesses if guess.bears_on_ttft]
    if left_out := loaded.skipped.total():
        found.append(f"That leaves out {counted(left_out, 'unusable row')}.")
    return found


def unproven(loaded: Loaded, table: Table, slo: Slo, could_pass: bool) -> list[str]:
    """Violations: a pass must hold however the file is read, and whatever was left out."""
    is_only_ttft = all(objective.metric == "ttft" for objective in slo.objectives)
    found = [guess.violation for guess in loaded.guesses if guess.bears_on_ttft or not is_only_ttft]
    left_out = loaded.skipped.total()
    if could_pass and left_out and _could_miss(table, left_out, slo):
        found.append(f"it could turn on the {counted(left_out, 'row')} left out")
    return found


def _could_miss(table: Table, left_out: int, slo: Slo) -> bool:
    # With no allowance for errors, a sheet's row of totals would be enough to fail.
    failed = int((~table.ok).sum())
    if 0 < slo.failed_share * (len(table) + left_out) < failed + left_out:
        return True
    for objective in slo.objectives:
        series = series_of(warm(table), objective.metric)
        share = objective.share * (1 + left_out / max(len(series), 1))
        if share > 1 or series.quantile(share) > objective.limit_ms:
            return True
    return False
