"""An accelerator's figures, from its name or as the user gives them."""

import re
from dataclasses import dataclass

from ttft.errors import InputError
from ttft.predict.catalogue import plain, table, unknown

_PCIE_GB_S = 32.0
# The table has no source for these links, so they are taken from the makers' own descriptions.
_ASSUMED_LINKS_GB_S = {"A100-SXM-40GB": 300.0, "MI300X": 448.0}
_RAW_FORM = "tflops=165,bandwidth=1008,memory=24 (TFLOP/s, GB/s, GB), and any of fp8= and link="
_MAKERS = re.compile(r"(?i)nvidia|geforce|amd|instinct")


@dataclass(frozen=True, slots=True)
class Hardware:
    """Dense rates of one device."""

    name: str
    tflops: float
    bandwidth_gb_s: float
    memory_gb: float
    link_gb_s: float = _PCIE_GB_S
    fp8_tflops: float | None = None
    int8_tops: float | None = None
    fp16_accumulate_tflops: float | None = None

    @property
    def is_apple(self) -> bool:
        return self.name.startswith("Apple")


def known_hardware() -> list[Hardware]:
    return [_from_row(name, row) for name, row in table("accelerators").items()]


def _from_row(name: str, row: dict[str, str]) -> Hardware:
    def figure(column: str) -> float:
        return float(row[column] or 0)

    return Hardware(
        name,
        tflops=figure("bf16_tflops"),
        bandwidth_gb_s=figure("bandwidth_gb_s"),
        memory_gb=figure("memory_gb"),
        link_gb_s=figure("interconnect_gb_s_one_way") or _ASSUMED_LINKS_GB_S.get(name, _PCIE_GB_S),
        fp8_tflops=figure("fp8_tflops") or None,
        int8_tops=figure("int8_tops") or None,
        fp16_accumulate_tflops=figure("fp16_fp16acc_tflops") or None,
    )


def find_hardware(text: str) -> Hardware:
    """A name may be shortened, as long as it stays that of one device."""
    if "=" in text:
        return _from_figures(text)
    wanted, known = plain(_MAKERS.sub("", text)), known_hardware()
    exact = [each for each in known if plain(each.name) == wanted]
    partial = [each for each in known if len(wanted) > 3 and wanted in plain(each.name)]
    if len(found := exact or partial) != 1:
        advice = f"Or give a doctor's profile, or figures: {_RAW_FORM}."
        raise unknown("hardware", text, table("accelerators"), advice)
    return found[0]


def _from_figures(text: str) -> Hardware:
    try:
        pairs = (each.split("=") for each in text.lower().replace(",", " ").split())
        figures = {name: float(value) for name, value in pairs}
        if not all(1e-3 <= value <= 1e6 for value in figures.values()):
            raise ValueError(text)
        hardware = Hardware(
            text,
            tflops=figures.pop("tflops"),
            bandwidth_gb_s=figures.pop("bandwidth"),
            memory_gb=figures.pop("memory"),
            link_gb_s=figures.pop("link", _PCIE_GB_S),
            fp8_tflops=figures.pop("fp8", None),
        )
        if figures:
            raise KeyError(*figures)
    except (ValueError, KeyError):
        raise InputError(f"Write a device's figures, all above 0, as {_RAW_FORM}.") from None
    return hardware
