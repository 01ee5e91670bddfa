"""Fit the constants of `ttft estimate` to published figures, and cross-validate them.

    python -m scripts.fit_estimate PUBLISHED.csv [--write]

The file has the columns model, hardware, precision, tensor_parallel, prompt_tokens, engine and
ttft_ms. Each constant is drawn towards a plausible value, as some families have few figures.
"""

import argparse
import csv
import json
from dataclasses import replace
from pathlib import Path

import numpy as np

from ttft.predict import physics
from ttft.predict.machine import Wish, find_machine
from ttft.predict.physics import Constants

PLAUSIBLE = {
    "vllm": Constants(0.7, 0.5, 40, 0.3, 0.6, 0, 0.15, 0.08),
    "tensorrt": Constants(0.7, 0.5, 40, 0.15, 0.6, 0, 0.15, 0.08),
    "llama.cpp": Constants(0.55, 0.3, 150, 0.1, 0.6, 8, 0.15, 0.25),
    "metal": Constants(0.75, 0.5, 100, 0.1, 0.6, 8, 0.15, 0),
}
# How far each may plausibly be from that, as a logarithm.
LEEWAY = np.array(Constants(0.25, 0.4, 0.7, 0.8, 0.5, 1.0, 0.7, 0.7))
NOISE = 0.12


def read_figures(path):
    figures = []
    for row in csv.DictReader(path.read_text("utf-8-sig").splitlines()):
        names = (row[name] for name in ("hardware", "model", "engine", "precision"))
        tokens = int(row["prompt_tokens"])
        rig = find_machine(Wish(*names, int(row["tensor_parallel"])), tokens).rig
        figures.append((rig, tokens, float(row["ttft_ms"])))
    return figures


def log_errors(figures, constants):
    predicted_ms = [replace(rig, constants=constants).step_ms([(0, n)]) for rig, n, _ in figures]
    return np.log(np.array(predicted_ms) / [ms for *_, ms in figures])


def fit(figures, family):
    """Gauss-Newton on the constants' logarithms, with outliers played down."""
    own, plausible = [each for each in figures if each[0].family == family], PLAUSIBLE[family]

    def constants(shift):
        return Constants(*(float(f"{value:.6g}") for value in plausible * np.exp(shift)))

    shift, nudges = np.zeros(len(plausible)), 0.01 * np.eye(len(plausible))
    for _ in range(12 if own else 0):
        errors = log_errors(own, constants(shift))
        slopes = np.array([log_errors(own, constants(shift + n)) - errors for n in nudges]).T / 0.01
        weights = (1 + (errors / NOISE) ** 2) ** -0.25 / NOISE
        design = np.vstack([slopes * weights[:, None], np.diag(1 / LEEWAY)])
        shift -= 0.7 * np.linalg.lstsq(design, np.r_[errors * weights, shift / LEEWAY])[0]
    return constants(shift)


def cross_validate(figures):
    """The errors on each pair of model and hardware, of a fit that has not seen the pair."""
    by_pair, errors = {}, {}
    for figure in figures:
        by_pair.setdefault((figure[0].shape.name, figure[0].hardware.name), []).append(figure)
    for pair, own in by_pair.items():
        others = [each for each in figures if each not in own]
        fits = {family: fit(others, family) for family in {each[0].family for each in own}}
        errors[pair] = [float(np.expm1(log_errors([e], fits[e[0].family])[0])) for e in own]
    return errors


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("published", type=Path)
    parser.add_argument("--write", action="store_true", help="replace the package's constants")
    arguments = parser.parse_args()
    figures = read_figures(arguments.published)
    errors = cross_validate(figures)
    for pair, own in errors.items():
        print(*pair, *(f"{error:+.0%}" for error in own))
    median, p90 = np.percentile(np.abs(np.concatenate(list(errors.values()))), [50, 90]).round(3)
    families = {family: fit(figures, family)._asdict() for family in PLAUSIBLE}
    result = {
        "cross_validation": {"figures": len(figures), "median_error": median, "p90_error": p90},
        "families": {f: {n: float(f"{v:.3g}") for n, v in c.items()} for f, c in families.items()},
    }
    print(text := json.dumps(result, indent=2))
    if arguments.write:
        (Path(physics.__file__).with_name("data") / "fitted.json").write_text(text + "\n")


if __name__ == "__main__":
    main()
