"""Reading the few series that bear on TTFT from a known server's Prometheus page."""

import math
import re

from ttft.servers.known import SERVERS, UNKNOWN
from ttft.servers.server import Server


def _quantities(server: Server) -> dict[str, str]:
    """By series. A histogram gives one quantity that ends in _sum, and one in _count."""
    found = {name: quantity for quantity, name in server.series.items()}
    for quantity, name in server.histograms.items():
        found |= {name + ending: quantity + ending for ending in ("_sum", "_count")}
    return found


_QUANTITIES = {name: each for server in SERVERS for name, each in _quantities(server).items()}
_OWNERS = {name: server for server in SERVERS for name in _quantities(server)}
_GAUGES = ("waiting", "running")
# One search, since parsing every line of a page of thousands would stall the load beside it.
_SAMPLE = re.compile(
    rf"^({'|'.join(_QUANTITIES)})({{.*}})?[ \t]+([-+]?\d*\.?\d+(?:[eE][-+]?\d+)?)(?=\s|$)",
    re.MULTILINE,
)


def read_page(page: bytes) -> dict[str, float]:
    """Each quantity that the page has, summed over its labels."""
    samples = _SAMPLE.findall(page.decode(errors="replace"))
    with_total = {name for name, labels, _ in samples if _is_total(name, labels)}
    totals: dict[str, float] = {}
    for name, labels, value in samples:
        is_counted_already = name in with_total and not _is_total(name, labels)
        if math.isfinite(float(value)) and not is_counted_already:
            totals[_QUANTITIES[name]] = totals.get(_QUANTITIES[name], 0.0) + float(value)
    return totals


def _is_total(name: str, labels: str) -> bool:
    total_label = _OWNERS[name].total_label
    return _QUANTITIES[name] in _GAUGES and total_label is not None and total_label in labels


def server_of(page: bytes) -> str:
    """The name of the server whose page it is."""
    sample = _SAMPLE.search(page.decode(errors="replace"))
    return (_OWNERS[sample[1]] if sample else UNKNOWN).name
