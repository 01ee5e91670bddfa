# SHIM
# ruff: noqa
# type: ignore
from ttft.render.terminal import print_report
from ttft.render.bench import bench_report


def bench_page(*values):  # type: ignore  # SHIM
    from ttft.render.html import page_of

    return page_of(bench_report(*values))
