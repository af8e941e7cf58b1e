"""How often `compare` cries wolf, and how often its intervals hold the truth, in simulation.

    python scripts/benchmarks/false_alarms.py [--suites N]

Every launch has a level of its own, and its steps scatter around that with rare long ones. Cases
differ in how noisy they are, and share part of a launch's level, as cases in one worker do. The
baseline tests the steps of one launch, each case at 5%. Exit status 1 means a missed target.
"""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy
import scipy.stats

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT))

from orchestrator.benchmarks.cases import CaseResults  # noqa: E402
from orchestrator.benchmarks.registry import kind_of  # noqa: E402
from orchestrator.compare.gate import of_two_runs  # noqa: E402
from orchestrator.compare.policy import Policy  # noqa: E402
from orchestrator.results import journal, stats  # noqa: E402
from orchestrator.results.records import Result  # noqa: E402

CASES, STEPS = 100, 30
# The strictest test: any change that is found at all fails the gate.
NO_THRESHOLD = Policy(thresholds={"time": 0.0})


class Rates(NamedTuple):
    """The first two are shares of suites, and the last is one of cases."""

    alarms: float
    findings: float
    coverage: float


def steps_ms(random: numpy.random.Generator, replicates: int, noisier: float = 1.0) -> Any:
    """By case, launch and step. Launches differ by 0.5% to 5%, and steps by 1% to 10%."""
    between = numpy.geomspace(0.005, 0.05, CASES)[:, None, None] * noisier
    within = numpy.geomspace(0.01, 0.1, CASES)[numpy.arange(CASES) * 37 % CASES, None, None]
    own, shared = random.normal(size=(CASES, replicates, 1)), random.normal(size=(replicates, 1))
    scatter = within * random.normal(size=(CASES, replicates, STEPS))
    pauses = 5 * within * (random.random((CASES, replicates, STEPS)) < 0.02)
    return 100 * numpy.exp(between * (0.8 * own + 0.6 * shared)) * (1 + scatter + pauses)


def suites(
    count: int, replicates: int, truth: float, noisier: float = 1.0, seed: int = 0
) -> Iterator[tuple[Any, Any]]:
    random = numpy.random.default_rng(seed)
    for _ in range(count):
        yield steps_ms(random, replicates), truth * steps_ms(random, replicates, noisier)


def of_compare(count: int, replicates: int, truth: float = 1.0, noisier: float = 1.0) -> Rates:
    record = journal.read(ROOT / "tests/records/format1-h100.jsonl")[0]
    kind = kind_of(record.case)

    def run(steps: Any) -> list[CaseResults]:
        means, deviations = steps.mean(2).tolist(), steps.std(2, ddof=1).tolist()
        return [
            CaseResults(kind, [launch(case, mean, std) for mean, std in zip(*own, strict=True)])
            for case, own in enumerate(zip(means, deviations, strict=True))
        ]

    def launch(case: int, mean: float, std: float) -> Result:
        summary = record.summary.replace(step_ms_mean=mean, step_ms_std=std, compile_s=None)
        return record.replace(id=str(case), summary=summary)

    alarms = findings = covered = 0
    for base, new in suites(count, replicates, truth, noisier):
        result = of_two_runs(run(base), run(new), NO_THRESHOLD)
        times = [change for change in result.changes if change.metric == kind.time_metric]
        alarms += bool(result.violations)
        findings += any(change.better or change.worse for change in times)
        covered += sum(
            low <= truth <= high for low, high in filter(None, (c.interval for c in times))
        )
    return Rates(alarms / count, findings / count, covered / count / CASES)


def of_one_process(count: int) -> Rates:
    tests = [
        scipy.stats.ttest_ind(new[:, 0], base[:, 0], axis=1) for base, new in suites(count, 1, 1.0)
    ]
    found = numpy.array([test.pvalue < 0.05 for test in tests])
    slower = found & numpy.array([test.statistic > 0 for test in tests])
    return Rates(slower.any(1).mean(), found.any(1).mean(), 1 - found.mean())


def of_rounds(count: int, rounds: int = 30) -> tuple[float, float]:
    """The share of cases ever called different after some round: by us, and by a t test."""
    ours = plain = 0
    for base, new in suites(count, rounds, 1.0):
        for one, other in zip(base.mean(2).tolist(), new.mean(2).tolist(), strict=True):
            looks = [(one[:n], other[:n]) for n in range(3, rounds + 1)]
            ours += any(stats.of_rounds(*look).p <= 0.05 for look in looks)
            plain += any(stats.of_pairs(*look).p <= 0.05 for look in looks)
    return ours / count / CASES, plain / count / CASES


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suites", type=int, default=1000)
    count, met = parser.parse_args().suites, True
    print("| | Suites with an alarm | With any finding | Intervals that hold the truth |")
    print("|---|---|---|---|")
    print(
        "| Baseline: the steps of one launch | {:.1%} | {:.1%} | {:.1%} |".format(
            *of_one_process(count)
        )
    )
    for replicates in (1, 2, 3, 5, 10):
        rates = of_compare(count, replicates)
        coverage = f"{rates.coverage:.1%}" if replicates > 1 else "none given"
        cells = f"{rates.alarms:.1%} | {rates.findings:.1%} | {coverage}"
        print(f"| `replicates={replicates}` | {cells} |")
        met &= rates.alarms <= 0.05 and (replicates == 1 or 0.93 <= rates.coverage <= 0.97)
    for replicates in (3, 5):
        coverage = f"{of_compare(count, replicates, 1.1, noisier=3).coverage:.1%}"
        print(
            f"| `replicates={replicates}`, new 10% slower and 3 times as noisy | | | {coverage} |"
        )
    ours, plain = of_rounds(max(1, count // 10))
    print(f"\nLooking after each of 30 rounds finds a false change in {ours:.1%} of cases.")
    print(f"With a plain t test it would in {plain:.1%}.")
    return int(not (met and ours <= 0.05))


if __name__ == "__main__":
    sys.exit(main())
