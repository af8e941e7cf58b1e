"""Holds the model of collectives against logs of nccl-tests.

    python scripts/benchmarks/collective_error.py --fit LOG ... --predict LOG ... [--preset NAME]

It prints the error over the sizes from 32 MiB to 8 GiB. Exit status 1 means that the median is over
5% for a log that was fitted, or over 10% for one that was predicted from those.
"""

import argparse
import statistics
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from orchestrator.benchmarks.emulation.collective_model import Shape, collective_ms, fitted_ms
from orchestrator.benchmarks.emulation.links import Links, links_of
from orchestrator.benchmarks.emulation.measurements import measured
from orchestrator.benchmarks.emulation.network import describe
from orchestrator.settings.network import NETWORKS, Network

# nccl-tests rounds a size down to a multiple of the ranks.
SMALLEST, LARGEST = 31 * 2**20, 8 * 2**30
FITTED, PREDICTED = 0.05, 0.10


def errors(links: Links, log: str, by_formula: bool = False) -> Iterator[float]:
    """`by_formula` uses the fitted model even for a group whose own times would be looked up."""
    for curve in measured(log, "cuda", None).curves:
        shape = Shape(curve.kind, curve.ranks, curve.nodes)
        for size, ms in zip(curve.bytes, curve.ms, strict=True):
            if SMALLEST <= size <= LARGEST and by_formula:
                yield abs(fitted_ms(shape, size, curve, links, True) / ms - 1)
            elif SMALLEST <= size <= LARGEST:
                yield abs(collective_ms(shape, size, links) / ms - 1)


def fitted_to(logs: Sequence[str]) -> Links:
    return links_of(describe(Network(results=tuple(logs)), "cuda", None))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--fit", nargs="+", default=[])
    parser.add_argument("--predict", nargs="+", default=[])
    parser.add_argument("--preset", choices=list(NETWORKS)[1:], help="Predict with it, not a fit.")
    options, missed = parser.parse_args(), False
    preset = options.preset and links_of(describe(NETWORKS[options.preset](), "cuda", None))
    links = preset or fitted_to(options.fit)
    print("| Log | Was | Median error | Largest error |\n|---|---|---|---|")
    for log in (*options.fit, *options.predict):
        fitted = log in options.fit
        found = list(errors(links, log, by_formula=fitted))
        missed |= not preset and statistics.median(found) > (FITTED if fitted else PREDICTED)
        how = "fitted" if fitted else "predicted"
        print(f"| {Path(log).stem} | {how} | {statistics.median(found):.1%} | {max(found):.1%} |")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
