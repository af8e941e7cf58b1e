"""Statistics: the spread of samples, intervals over launches, and the ratio of two sides."""

import math
import statistics
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeVar

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)


def mean_interval(means: Sequence[float]) -> float | None:
    """Half the width of a 95% t interval, from one value for each process."""
    if len(means) < 2:
        return None
    return t_quantile(len(means) - 1) * statistics.stdev(means) / math.sqrt(len(means))


def t_quantile(freedom: float) -> float:
    # Imports are local in this module: workers and refusals should not wait for SciPy.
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


_PERCENTILES = {"min": 0, "p10": 10, "median": 50, "p90": 90, "p99": 99, "max": 100}


def spread(step_ms: Sequence[float]) -> dict[str, Any]:
    """The `step_ms_` fields of a Summary."""
    import numpy

    times = numpy.asarray(step_ms, dtype=float)
    values = numpy.percentile(times, list(_PERCENTILES.values())).tolist()
    values = dict(zip(_PERCENTILES, values, strict=True))
    values |= {
        "mean": float(times.mean()),
        "std": float(times.std(ddof=1)) if step_ms[1:] else None,
    }
    return {f"step_ms_{name}": value for name, value in values.items()}


ALPHA = 0.05
# The variance of the effect, in deviations of one round, that the sequential test is tuned to.
_EFFECT_VARIANCE = 10.0
# Below this, a spread is rounding error.
_NO_SPREAD = 1e-12

Basis = Literal["launches", "pairs", "rounds", "exact", "assumed"]


@dataclass(frozen=True)
class Ratio:
    """`half` is half the 95% interval of `log`. `p` is two-sided, and not corrected."""

    log: float
    half: float
    p: float
    basis: Basis
    # The standard error of `log`, and whether `p` rests on a noise that was not measured.
    error: float = 0.0
    assumes: bool = False

    @property
    def value(self) -> float:
        return math.exp(self.log)

    @property
    def is_significant(self) -> bool:
        """For one comparison alone. Among several, `corrected` gives the p to go by."""
        return self.p <= ALPHA and abs(self.log) > self.half

    @property
    def interval(self) -> tuple[float, float] | None:
        """None where the launches do not give one."""
        if self.basis == "assumed" or self.half > 20:
            return None
        return math.exp(self.log - self.half), math.exp(self.log + self.half)


def of_launches(base: Sequence[float], new: Sequence[float], least: float = 0.0) -> Ratio:
    """From launches that have nothing to do with each other. One side needs two or more.

    A launch is taken to deviate by at least the share `least`, as a clock's ticks can tie.
    """
    (m, mean_a, var_a), (n, mean_b, var_b) = (_moments(_logs(side), least) for side in (base, new))
    log, pooled = mean_b - mean_a, m + n - 2
    # If nothing has changed, the spreads are equal too, and Student's test is exact.
    variance = ((m - 1) * var_a + (n - 1) * var_b) / pooled * (1 / m + 1 / n)
    found = _student(log, variance, pooled, "launches")
    # Under three launches cannot tell two spreads apart.
    if min(m, n) < 3 or found.basis == "exact":
        return found
    a, b = var_a / m, var_b / n
    # Welch's own degrees of freedom. Satterthwaite's give a 97% interval at three launches.
    freedom = min(pooled, (a + b) ** 2 / (a**2 / (m + 1) + b**2 / (n + 1)) - 2)
    return replace(found, half=t_quantile(freedom) * math.sqrt(a + b), error=math.sqrt(a + b))


def of_pairs(base: Sequence[float], new: Sequence[float], least: float = 0.0) -> Ratio:
    """From two or more launches in each of which both sides were timed."""
    count, mean, variance = _moments(_gaps(base, new), least)
    return _student(mean, variance / count, count - 1, "pairs")


def with_assumed(ratio: Ratio, deviation: float) -> Ratio:
    """Two launches tell so little of the noise that a t test would miss even a gross change.

    So the test of a lone launch is made too, with the larger deviation. Each gets half the chance.
    """
    assumed = _normal_p(ratio.log / max(deviation, ratio.error))
    return replace(ratio, p=min(1.0, 2 * min(ratio.p, assumed)), assumes=True)


def of_rounds(base: Sequence[float], new: Sequence[float], least: float = 0.0) -> Ratio:
    """As `of_pairs`, but it holds however often it is looked at and whenever the rounds stop.

    Under a normal prior on the effect, the Bayes factor of the t statistic is a martingale if
    there is no effect. So it ever reaches 1/p with a chance of at most p.
    """
    count, mean, variance = _moments(_gaps(base, new), least)
    if variance <= _NO_SPREAD**2:
        return _exact(mean)
    prior = 1 + count * _EFFECT_VARIANCE
    x = count * mean**2 / variance / (count - 1)
    log_factor = count / 2 * (math.log1p(x) - math.log1p(x / prior)) - math.log(prior) / 2
    reach = (math.sqrt(prior) / ALPHA) ** (2 / count)
    edge = (reach - 1) / (1 - reach / prior) if reach < prior else math.inf
    half = math.sqrt(edge * (count - 1) * variance / count)
    return Ratio(mean, half, math.exp(-max(0.0, log_factor)), "rounds")


def of_one_each(base: float, new: float, deviation: float) -> Ratio:
    """`deviation` is that of the ratio's logarithm, and has to be assumed."""
    log = math.log(new) - math.log(base)
    if not deviation:
        return _exact(log)
    half = statistics.NormalDist().inv_cdf(1 - ALPHA / 2) * deviation
    return Ratio(log, half, _normal_p(log / deviation), "assumed", deviation, True)


def corrected(ratios: Sequence[Ratio]) -> list[float]:
    """Holm's p-values: the chance of any false finding among them all, however they depend.

    An exact value cannot be a false finding, and so does not count against the others.
    """
    found = [ratio.p for ratio in ratios]
    tested = sorted((i for i, r in enumerate(ratios) if r.basis != "exact"), key=found.__getitem__)
    highest = 0.0
    for place, index in enumerate(tested):
        found[index] = highest = max(highest, min(1.0, (len(tested) - place) * found[index]))
    return found


def geometric_mean(values: Sequence[float]) -> float:
    if len(set(values)) == 1:
        return values[0]
    return math.exp(math.fsum(_logs(values)) / len(values))


def _student(log: float, variance: float, freedom: int, basis: Basis) -> Ratio:
    from scipy.special import stdtr

    if variance <= _NO_SPREAD**2:
        return _exact(log)
    error = math.sqrt(variance)
    p = 2 * float(stdtr(freedom, -abs(log) / error))
    return Ratio(log, t_quantile(freedom) * error, p, basis, error)


def _exact(log: float) -> Ratio:
    same = abs(log) <= _NO_SPREAD
    return Ratio(0.0 if same else log, 0.0, float(same), "exact")


def _logs(values: Sequence[float]) -> list[float]:
    return list(map(math.log, values))


def _gaps(base: Sequence[float], new: Sequence[float]) -> list[float]:
    return [b - a for a, b in zip(_logs(base), _logs(new), strict=True)]


def _moments(values: Sequence[float], least: float) -> tuple[int, float, float]:
    count, mean = len(values), math.fsum(values) / len(values)
    squares = math.fsum((value - mean) ** 2 for value in values)
    return count, mean, max(least**2, squares / max(1, count - 1))


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups: dict[Key, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def _normal_p(deviations: float) -> float:
    return math.erfc(abs(deviations) / math.sqrt(2))
