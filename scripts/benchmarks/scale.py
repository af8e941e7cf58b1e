"""Planning 10,000 operator cases, and aggregating 4,096 ranks of 200 synthetic steps.

    python scripts/benchmarks/scale.py

Each stands beside a baseline that does next to nothing. Exit status 1 means a missed target.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT))

from orchestrator.benchmarks.model.summary import model_result  # noqa: E402
from orchestrator.benchmarks.model.table import measured_rows, model_table  # noqa: E402
from orchestrator.benchmarks.registry import kind_of  # noqa: E402
from orchestrator.launch.supervisor import CaseReport, Task  # noqa: E402
from orchestrator.results import journal  # noqa: E402
from orchestrator.results.decode import as_stored  # noqa: E402
from orchestrator.results.plan import CaseGroup, Point  # noqa: E402

PLAN_S, AGGREGATE_S = 5.0, 2.0
STEPS, SLOW_RANK = 200, 1


def median_s(action: Callable[[], object]) -> float:
    seconds = []
    for _ in range(3):
        began = time.perf_counter()
        action()
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds)


def plan(cases: int, *words: str) -> None:
    command = [sys.executable, "-m", "orchestrator", *words, "dry_run=true"]
    done = subprocess.run(command, cwd=ROOT, check=True, capture_output=True)
    assert len(done.stdout.splitlines()) == cases


def aggregation(size: int) -> Callable[[], None]:
    """From the ranks' samples to the summary, its warnings, the record and its table."""
    record = journal.read(ROOT / "tests/records/format1.jsonl")[0]
    group = CaseGroup(record.case.replace(world_size=size, steps=STEPS))
    task = Task(Point(groups=(group,)), group, kind_of(group.case).worker_spec(group.case, 0))
    environment = record.environment.copy()
    environment["cores"] = size
    random = numpy.random.default_rng(0)
    steps, waits = random.normal(100, 1, (size, STEPS)), random.normal(40, 1, (size, STEPS))
    waits[SLOW_RANK] -= 30
    samples = [
        {"rank": rank, "step_ms": own, "host_ms": own, "wait_ms": waited}
        for rank, (own, waited) in enumerate(zip(steps.tolist(), waits.tolist(), strict=True))
    ]

    def aggregate() -> None:
        ranks = [record.ranks[0].replace(**own) for own in samples]
        report = CaseReport(task=task, started_at="now", environment=environment, ranks=ranks)
        result = as_stored(model_result(report))
        model_table(result, measured_rows)
        assert result.summary.straggler_rank == SLOW_RANK

    return aggregate


def main() -> int:
    both = ("variants=[eager,compile]", "dtypes=[bf16,fp32]")
    with tempfile.TemporaryDirectory() as folder:
        shapes = Path(folder, "shapes.json")
        shapes.write_text(json.dumps([[size + 1, 64] for size in range(2500)]))
        five = "shapes=[[1],[2],[3],[4],[5]]"
        rows: list[tuple[str, Callable[[], None], float | None]] = [
            ("plan 4 cases", partial(plan, 4, "op=add", "shapes=[[1]]", *both), None),
            (
                "plan 10,000 from a shape file",
                partial(plan, 10_000, "op=add", f"shapes_file={shapes}", *both),
                PLAN_S,
            ),
            (
                "plan 10,000 as 500 points",
                partial(plan, 10_000, "-m", "op=add,mul", "seed=range(250)", five, *both),
                PLAN_S,
            ),
            ("aggregate 2 ranks", aggregation(2), None),
            ("aggregate 4,096 ranks", aggregation(4096), AGGREGATE_S),
        ]
        missed = False
        for title, action, target in rows:
            seconds = median_s(action)
            verdict = (
                ""
                if target is None
                else f"  target {target:g} s " + ("met" if seconds < target else "MISSED")
            )
            print(f"{title:30} {seconds:6.2f} s{verdict}")
            missed |= "MISSED" in verdict
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
