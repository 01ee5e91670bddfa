# SHIM
# ruff: noqa
# type: ignore
from ttft.render.terminal import print_report
from ttft.render.estimate import estimate_report


def estimates_page(*values):  # type: ignore  # SHIM
    from ttft.render.html import page_of

    return page_of(estimate_report(*values))


def print_estimates(value, page):  # type: ignore  # SHIM
    from ttft.render.terminal import print_report

    print_report(estimate_report(value), {"Page": page})
