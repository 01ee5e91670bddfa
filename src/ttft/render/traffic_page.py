# SHIM
# ruff: noqa
# type: ignore
from ttft.render.terminal import print_report
from ttft.render.traffic import traffic_report


def traffic_page(*values):  # type: ignore  # SHIM
    from ttft.render.html import page_of

    return page_of(traffic_report(*values))
