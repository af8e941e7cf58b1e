"""Numbers as people read them. What was not measured is a dash, never a zero."""

import math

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


def count(value: int) -> str:
    for scale, suffix in ((1e9, "B"), (1e6, "M")):
        if value >= scale:
            return number(value / scale) + suffix
    return f"{value:,}"


def plural(amount: int, noun: str, nouns: str | None = None) -> str:
    return f"{amount} {noun if amount == 1 else nouns or noun + 's'}"
