"""A length in tokens: one number, or a distribution to draw from."""

import math
import random
import re
from dataclasses import dataclass

from ttft.errors import InputError

MAX_TOKENS = 2_000_000
_MAX_SIGMA = 3

_FORMS = re.compile(r"(\d+)|(\d+)-(\d+)|(normal|lognormal):(\d+):(\d*\.?\d+)")


@dataclass(frozen=True, slots=True)
class Length:
    text: str
    kind: str
    first: float
    second: float

    @classmethod
    def parse(cls, text: str, flag: str) -> "Length":
        match = _FORMS.fullmatch(text := text.strip().lower()) if len(text) < 64 else None
        if match is None:
            length = None
        elif match[4]:
            length = cls(text, match[4], float(match[5]), float(match[6]))
        else:
            length = cls(text, "uniform", float(match[1] or match[2]), float(match[1] or match[3]))
        if length is None or not length._is_sane():
            raise InputError(
                f"{flag} takes a number of tokens from 1 to {MAX_TOKENS:,}, a range such as "
                f"100-2000, normal:MEAN:DEVIATION or lognormal:MEDIAN:SIGMA (at most {_MAX_SIGMA})."
            )
        return length

    def _is_sane(self) -> bool:
        least = self.first if self.kind == "uniform" else 0
        most = _MAX_SIGMA if self.kind == "lognormal" else MAX_TOKENS
        return 1 <= self.first <= MAX_TOKENS and least <= self.second <= most

    def draw(self, source: random.Random) -> int:
        if self.kind == "uniform":
            return source.randint(int(self.first), int(self.second))
        if self.kind == "normal":
            tokens = source.gauss(self.first, self.second)
        else:
            tokens = source.lognormvariate(math.log(self.first), self.second)
        return min(max(round(tokens), 1), MAX_TOKENS)
