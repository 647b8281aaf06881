"""Numbers of bytes, as people write them."""

from __future__ import annotations

import re

_PREFIXES = "KMGT"


def parse_bytes(text: str) -> int | None:
    """None if it is no size. A unit is required: a bare 80 is more likely gigabytes than bytes."""
    match = re.fullmatch(r"(\d{1,18}(?:\.\d+)?) *(?:([KMGT])(I?)B?|B)", text.strip().upper())
    if match is None:
        return None
    number, prefix, is_binary = match.groups()
    base: int = 1024 if is_binary else 1000
    return int(float(number) * base ** (_PREFIXES.index(prefix) + 1 if prefix else 0))


def show_bytes(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, len(_PREFIXES))
    return f"{count / 1024**power:,.2f} {_PREFIXES[power - 1]}iB" if power else f"{count} B"
