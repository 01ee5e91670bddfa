# SHIM
# ruff: noqa
# type: ignore
from ttft.render.terminal import print_report
from ttft.render.traffic import traffic_report


def print_traffic(value, page):  # type: ignore  # SHIM
    from ttft.render.terminal import print_report

    print_report(traffic_report(value, ""), {"Page": page})
