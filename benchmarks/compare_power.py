"""How often `compare` is wrong on runs whose neighbouring requests are correlated.

python -m benchmarks.compare_power
"""

import numpy as np

from ttft.diagnose.compare import Verdict, compare_series, overall_verdict
from ttft.record.percentiles import Series

REQUESTS = 500


def correlated_run(random, correlation, sigma, requests=REQUESTS):
    """Log-normal TTFTs around 100 ms whose logarithms follow an AR(1) process."""
    noise = random.normal(size=requests)
    for index in range(1, requests):
        noise[index] = correlation * noise[index - 1] + np.sqrt(1 - correlation**2) * noise[index]
    return 100 * np.exp(sigma * noise)


def share_judged(correlation, sigma, slowdown, wanted, pairs=200):
    hits = 0
    for seed in range(pairs):
        random = np.random.default_rng(seed)
        before, after = (
            Series(correlated_run(random, correlation, sigma) * k) for k in (1, slowdown)
        )
        hits += overall_verdict(compare_series(before, after))[0] in wanted
    return hits / pairs


def false_verdicts(correlation, sigma):
    return share_judged(correlation, sigma, 1.0, (Verdict.BETTER, Verdict.WORSE))


def regressions_caught(correlation, sigma):
    return share_judged(correlation, sigma, 1.2, (Verdict.WORSE,))


if __name__ == "__main__":
    print("| Correlation | Sigma | False verdicts | 20% regressions caught |")
    for correlation in (0, 0.5, 0.7, 0.8, 0.9, 0.95):
        for sigma in (0.15, 0.25, 0.4):
            shares = (judged(correlation, sigma) for judged in (false_verdicts, regressions_caught))
            print(
                f"| {correlation} | {sigma} |", " | ".join(f"{share:.1%}" for share in shares), "|"
            )
