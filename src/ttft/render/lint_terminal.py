# SHIM
# ruff: noqa
# type: ignore
from ttft.render.terminal import print_report
from ttft.render.lint import lint_report


def print_lint(*values):
    print_report(lint_report(*values))
