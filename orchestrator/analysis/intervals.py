"""Confidence intervals."""

import math
from collections.abc import Sequence


def median_interval(samples: Sequence[float]) -> tuple[float, float] | None:
    """A 95% interval of the median from order statistics; None for fewer than six samples.

    It speaks of one process. Another launch of the same case can fall well outside it.
    """
    count = len(samples)
    # The most samples that can be left out at each end: a binomial tail of at most 2.5%.
    if count > 500:
        outside = int(count / 2 - 0.98 * math.sqrt(count)) - 1
    else:
        outside, tail = -1, 0
        while (tail := tail + math.comb(count, outside + 1)) <= 0.025 * 2**count:
            outside += 1
    if outside < 0:
        return None
    ordered = sorted(samples)
    return ordered[outside], ordered[-1 - outside]
