"""Text and numbers as they are shown. What was not measured is a dash, never a zero."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence


def printable(text: str) -> str:
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n")


def shortened(names: Iterable[str], width: int) -> list[str]:
    """Cut in the middle to `width`, or to as much more as keeps different names different."""
    whole = list(map(one_line, names))
    while len(set(cut := [_cut(name, width) for name in whole])) < len(set(whole)):
        width += 1
    return cut


def _cut(name: str, width: int) -> str:
    start = (width - 3) // 2
    return name if len(name) <= width else f"{name[:start]}...{name[start + 3 - width :]}"


def joined(*parts: object, by: str = " ") -> str:
    """Joins the parts that are not empty, None or False."""
    return by.join(str(part) for part in parts if part)


MISSING = "-"


def number(value: float | None, digits: int = 4) -> str:
    """`digits` significant digits, or every digit before the point. Never an exponent."""
    if value is None:
        return MISSING
    if value == 0:
        return "0"
    power = math.floor(math.log10(abs(float(f"{value:.{digits}g}"))))
    return f"{value:,.{max(0, digits - 1 - power)}f}"


def size(value_bytes: int | None) -> str:
    if value_bytes is None:
        return MISSING
    scale, unit = (2**30, "GiB") if value_bytes >= 2**30 else (2**20, "MiB")
    return f"{number(value_bytes / scale)} {unit}"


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
    runs = (list(run) for _, run in itertools.groupby(enumerate(numbers), lambda n: n[1] - n[0]))
    return ",".join(f"{run[0][1]}-{run[-1][1]}" if run[1:] else str(run[0][1]) for run in runs)


def named_ranks(ranks: Sequence[int]) -> str:
    return f"{'rank' if len(ranks) == 1 else 'ranks'} {ranges(ranks)}"


def plural(amount: int, noun: str, nouns: str | None = None) -> str:
    return f"{amount:,} {noun if amount == 1 else nouns or noun + 's'}"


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


def span(values: Iterable[float], show: Callable[[float], str]) -> str:
    """From the least to the greatest, or one value if both read the same."""
    own = list(values)
    return " to ".join(dict.fromkeys(map(show, (min(own), max(own)))))


def microseconds(value_ms: float | None, digits: int = 4) -> str:
    return number(None if value_ms is None else value_ms * 1e3, digits)
