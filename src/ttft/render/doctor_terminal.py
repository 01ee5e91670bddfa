# SHIM
# ruff: noqa
# type: ignore
from ttft.render.terminal import print_report
from ttft.render.doctor import doctor_report


def print_diagnosis(value, page):  # type: ignore  # SHIM
    from ttft.render.terminal import print_report

    print_report(doctor_report(value), {"Page": page})
