"""Does `diagnose` put the planted cause first, and leave healthy traffic alone?

    python -m benchmarks.planted_traffic [SCENARIOS] [FIRST_SEED]

Every second scenario hides the split between queue and prefill, and every third has two causes. Of
two, the right one gains more when taken out of the simulation, at the percentile ranked by.
"""

import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np

from tests.support import traffic
from ttft.diagnose.traffic.keeping import Assumptions
from ttft.diagnose.verdicts.traffic import diagnose_traffic
from ttft.inputs.sources import load

OUTSIDE_THE_SERVER = traffic.CAUSES[:3]
CLOSE_ENOUGH = 0.8  # Two gains this alike may come in either order.


def diagnosed(columns, is_split):
    with tempfile.TemporaryDirectory() as folder:
        columns = columns if is_split else traffic.without_start_mark(columns)
        path = traffic.write_jsonl(Path(folder) / "marks.jsonl", columns)
        return diagnose_traffic(load([path]), Assumptions()).groups[0]


def world_with(causes, seed):
    world = traffic.healthy(np.random.default_rng(seed))
    for cause in causes:
        world = traffic.plant(
            cause, world, np.random.default_rng([seed, traffic.CAUSES.index(cause)])
        )
    return traffic.simulate(world, seed)


def faulty_scenario(seed):
    """The causes that may come first, and the one that did."""
    causes = [traffic.CAUSES[seed // 2 % len(traffic.CAUSES)]]
    if np.random.default_rng([seed, 99]).random() < 1 / 3:
        causes.append(next(c for c in np.roll(OUTSIDE_THE_SERVER, seed).tolist() if c != causes[0]))
    group = diagnosed(world_with(causes, seed), is_split=seed % 2 == 0)

    def wait_ms(planted):
        return np.percentile(traffic.ttft_ms(world_with(planted, seed)), int(group.percentile[1:]))

    gains_ms = {c: wait_ms(causes) - wait_ms([k for k in causes if k != c]) for c in causes}
    right = [cause for cause in causes if gains_ms[cause] >= CLOSE_ENOUGH * max(gains_ms.values())]
    return right, group.findings[0].cause if group.findings else None


def healthy_scenario(seed):
    return diagnosed(world_with([], seed), is_split=seed % 2 == 0)


def main(count=216, first=0):
    seeds, wrong = range(int(first), int(first) + int(count)), Counter()
    for seed in seeds:
        right, found = faulty_scenario(seed)
        if found not in right:
            wrong[right[0]] += 1
            print(f"seed {seed}: {right} was taken for {found}")
    print(
        f"First finding right in {len(seeds) - wrong.total()} of {len(seeds)}. Missed: "
        f"{dict(wrong)}"
    )
    groups = list(map(healthy_scenario, seeds))
    for name in ("findings", "slices", "change"):
        print(
            f"Healthy, with {name}: {sum(bool(getattr(g, name)) for g in groups)} of {len(seeds)}"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
