"""The statistics of one series of times."""

from collections.abc import Sequence
from typing import Any

import numpy

_PERCENTILES = {"min": 0, "p10": 10, "median": 50, "p90": 90, "p99": 99, "max": 100}


def spread(step_ms: Sequence[float]) -> dict[str, Any]:
    """The `step_ms_` fields of a Summary."""
    times = numpy.asarray(step_ms, dtype=float)
    values = numpy.percentile(times, list(_PERCENTILES.values())).tolist()
    figures = dict(zip(_PERCENTILES, values, strict=True))
    figures |= {
        "mean": float(times.mean()),
        "std": float(times.std(ddof=1)) if len(times) > 1 else None,
    }
    return {f"step_ms_{name}": value for name, value in figures.items()}
