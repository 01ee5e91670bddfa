# SHIM
# ruff: noqa
# type: ignore
from ttft.render.terminal import print_report
from ttft.render.doctor import doctor_report


def doctor_page(*values):  # type: ignore  # SHIM
    from ttft.render.html import page_of

    return page_of(doctor_report(*values))
