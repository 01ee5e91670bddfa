# SHIM
# ruff: noqa
# type: ignore
from ttft.render.terminal import print_report
from ttft.render.compare import compare_report


def print_comparison(*values):
    print_report(compare_report(*values))
