"""What a comparison of two runs finds."""

from __future__ import annotations

import dataclasses
import fnmatch
import math
from collections.abc import Iterable

#: A run may be this many times as far from the reference as the reference's own repeat is.
NOISE_FACTOR = 5


@dataclasses.dataclass(frozen=True)
class Divergence:
    #: "start", "gradient", "weight", "steps" or "checkpoint".
    what: str
    #: It follows "fsdp2 differs".
    text: str
    step: int | None = None
    parameter: str | None = None
    file: str | None = None


def is_ignored(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def relative(error: float, size: float) -> float:
    if not error:
        return 0.0
    return error / size if 0 < size < math.inf else math.inf


def off_by(error: float, allowed: float, size: float) -> str:
    if math.isinf(error):
        return "has another size, or is finite in only one run"
    if not size:
        return f"is off by {error:.1e}, and should be zero"
    return f"is off by {error / size:.1e} of its size, where {allowed / size:.1e} is allowed"
