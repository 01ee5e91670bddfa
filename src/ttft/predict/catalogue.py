"""The tables of known models and accelerators, and finding a name in one."""

import csv
import difflib
import functools
import re
from collections.abc import Iterable
from importlib.resources import files

from ttft.errors import InputError


@functools.cache
def table(name: str) -> dict[str, dict[str, str]]:
    """Rows by their first cell. Each names its source."""
    text = (files("ttft.predict") / "data" / f"{name}.csv").read_text("utf-8")
    return {next(iter(row.values())): row for row in csv.DictReader(text.splitlines())}


def plain(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())


def unknown(kind: str, name: str, known: Iterable[str], otherwise: str = "") -> InputError:
    by_plain, wanted = {plain(each): each for each in known}, plain(name[:200])
    containing = [each for each in by_plain if wanted and wanted in each]
    nearest = containing or difflib.get_close_matches(wanted, by_plain, 4, 0.3) or list(by_plain)
    names = ", ".join(by_plain[each] for each in nearest)
    return InputError(f"Unknown {kind} {name[:80]!r}. Nearest: {names}. {otherwise}".strip())
