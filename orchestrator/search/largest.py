"""The largest batch that fits: double, then bisect."""

import bisect
from collections.abc import Callable, Sequence
from typing import Protocol

# So many failures in a row that are not about memory end the climb.
PATIENCE = 2


class Attempt(Protocol):
    @property
    def fits(self) -> bool: ...

    @property
    def too_large(self) -> bool: ...


def find_largest(
    sizes: Sequence[int], first: int, attempt: Callable[[int], Attempt]
) -> tuple[int | None, int | None]:
    """The largest of `sizes` that fits, and the next one, which does not. Either may be None."""
    low, high, failures = -1, len(sizes), 0
    index = min(bisect.bisect_left(sizes, first), len(sizes) - 1)
    while index >= 0:
        result = attempt(sizes[index])
        if result.fits:
            low, high, failures = index, len(sizes), 0
        else:
            high, failures = min(high, index), failures + 1
        if result.too_large or failures == PATIENCE or index == len(sizes) - 1:
            break
        index = max(index + 1, bisect.bisect_right(sizes, 2 * sizes[index]) - 1)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if attempt(sizes[middle]).fits else (low, middle)
    return sizes[low] if low >= 0 else None, sizes[high] if high < len(sizes) else None
