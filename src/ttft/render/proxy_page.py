# SHIM
# ruff: noqa
# type: ignore
from ttft.render.terminal import print_report
from ttft.render.proxy import proxy_report
from ttft.render.html import page_of


def proxy_page(state):
    return page_of(proxy_report(state), is_live=True)
