# SHIM
# ruff: noqa
# type: ignore
from ttft.render.terminal import print_report
from ttft.render.bench import bench_report


def print_summary(summary, files):
    print_report(bench_report(summary), files)
