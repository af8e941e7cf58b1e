"""Confidence intervals."""

import math
import statistics
from collections.abc import Sequence


def mean_interval(means: Sequence[float]) -> float | None:
    """Half the width of a 95% t interval, from one figure for each process."""
    if len(means) < 2:
        return None
    return t_quantile(len(means) - 1) * statistics.stdev(means) / math.sqrt(len(means))


def differ(one: Sequence[float], other: Sequence[float]) -> bool:
    """Welch's test at 5%, on one figure for each process."""
    if min(len(one), len(other)) < 2:
        return False
    gap = abs(statistics.fmean(one) - statistics.fmean(other))
    a, b = (statistics.variance(side) / len(side) for side in (one, other))
    if a + b == 0:
        return gap > 0
    freedom = (a + b) ** 2 / (a**2 / (len(one) - 1) + b**2 / (len(other) - 1))
    return gap > t_quantile(freedom) * math.sqrt(a + b)


def t_quantile(freedom: float) -> float:
    # Not at the top: workers use this module, and need no SciPy.
    from scipy.special import stdtrit

    return float(stdtrit(freedom, 0.975))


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
