"""Numbers as people read them. What was not measured is a dash, never a zero."""

import itertools
import math
from collections.abc import Sequence

MISSING = "-"


def number(value: float | None, digits: int = 4) -> str:
    """`digits` significant digits, or every digit before the point. Never an exponent."""
    if value is None:
        return MISSING
    if value == 0:
        return "0"
    return f"{value:,.{max(0, digits - 1 - math.floor(math.log10(abs(value))))}f}"


def size(value_bytes: int | None) -> str:
    if value_bytes is None:
        return MISSING
    if value_bytes >= 2**30:
        return f"{number(value_bytes / 2**30)} GiB"
    return f"{number(value_bytes / 2**20)} MiB"


def amount(value_bytes: int) -> str:
    """As `size`, for messages, which can be small."""
    power = min(3, max(0, value_bytes.bit_length() - 1) // 10)
    scaled = value_bytes / 1024**power
    unit = ("B", "KiB", "MiB", "GiB")[power]
    return f"{int(scaled) if scaled.is_integer() else number(scaled)} {unit}"


def count(value: int) -> str:
    for scale, suffix in ((1e9, "B"), (1e6, "M")):
        if value >= scale:
            return number(value / scale) + suffix
    return f"{value:,}"


def ranges(numbers: Sequence[int]) -> str:
    """Ascending numbers as `0-3,7`."""
    runs = [
        [number for _, number in run]
        for _, run in itertools.groupby(enumerate(numbers), lambda item: item[1] - item[0])
    ]
    return ",".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)


def plural(amount: int, noun: str, nouns: str | None = None) -> str:
    return f"{amount} {noun if amount == 1 else nouns or noun + 's'}"


def duration(value_ms: float | None) -> str:
    if value_ms is None:
        return MISSING
    scale, unit = (1e-3, "s") if value_ms >= 1e4 else (1, "ms") if value_ms >= 1 else (1e3, "us")
    return f"{number(value_ms * scale)} {unit}"


def percent(share: float) -> str:
    return f"{share:.1%}"


def abridged(names: Sequence[str], most: int, separator: str = ", ") -> str:
    """The first few names, and how many more there are."""
    rest = [f"and {len(names) - most:,} more"] if len(names) > most else []
    return separator.join([*names[:most], *rest])


def microseconds(value_ms: float | None, digits: int = 4) -> str:
    return number(None if value_ms is None else value_ms * 1e3, digits)
