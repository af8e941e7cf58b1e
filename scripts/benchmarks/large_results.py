"""Loading up to 100,000 records, and opening a report of 10,000 cases in Chromium.

    python scripts/benchmarks/large_results.py [--against CHECKOUT]

The records are copies of real ones from an H100, with every sample, as cases of their own. The
baselines are json with pandas, and a report of the originals. Exit status 1 means a missed target.
With --against, it only compares the loading time with that of another checkout.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT))

from scripts.benchmarks.browser import seconds_to_draw  # noqa: E402

SOURCE = ROOT / "tests/records/format1-h100.jsonl"
LOAD_S, LOAD_GIB, OPEN_S = 10.0, 2.0, 5.0
# How much longer a record may take among 100,000 than among 10,000.
LINEAR = 1.3
LOADERS = {
    "load": ("import orchestrator.api", "orchestrator.load(path)"),
    "baseline": ("import json, pandas", "pandas.DataFrame(list(map(json.loads, open(path))))"),
}
TIMED = """
import resource, sys, time
{}
path, began = sys.argv[1], time.perf_counter()
frame = {}
print(len(frame), time.perf_counter() - began, resource.getrusage(0).ru_maxrss / 2**20)
"""


def write(path: Path, count: int) -> None:
    """An operator's copies differ in shape, and a model's in batch size."""
    records = list(map(json.loads, SOURCE.read_text().splitlines()))
    with path.open("w") as file:
        for number in range(count):
            copy, record = number // len(records), records[number % len(records)]
            case = record["case"] | {
                "shape": [record["case"]["shape"][0] + 3 * copy, *record["case"]["shape"][1:]]
            }
            case |= {"batch_size": case["shape"][0]} if case["batch_size"] else {}
            file.write(json.dumps(record | {"id": f"{number:016x}", "case": case}) + "\n")


def load(path: Path, count: int, how: str) -> tuple[float, float]:
    """Seconds and peak GiB in fresh processes: of three for us, and of one for the baseline."""
    command = [sys.executable, "-c", TIMED.format(*LOADERS[how]), str(path)]
    runs = [
        subprocess.check_output(command, cwd=ROOT).split() for _ in range(3 if how == "load" else 1)
    ]
    assert {int(rows) for rows, _, _ in runs} == {count}
    return statistics.median(float(run[1]) for run in runs), max(float(run[2]) for run in runs)


def against(other: Path, rounds: int = 9) -> int:
    """Interleaved fresh processes, which import the package from their working directory."""
    times: dict[Path, list[float]] = {ROOT: [], other.resolve(): []}
    with tempfile.NamedTemporaryFile(suffix=".jsonl") as file:
        write(Path(file.name), 100_000)
        command = [sys.executable, "-c", TIMED.format(*LOADERS["load"]), file.name]
        for number in range(rounds):
            for home in list(times)[:: -1 if number % 2 else 1]:
                times[home].append(float(subprocess.check_output(command, cwd=home).split()[1]))
    for home, own in times.items():
        print(f"{home}: median {statistics.median(own):.2f} s, {min(own):.2f} to {max(own):.2f}")
    ours, theirs = map(statistics.median, times.values())
    return int(ours > theirs)


def report(results: Path, page: Path) -> tuple[float, float]:
    """Seconds to write it, and the median of three openings until every chart is drawn."""
    began = time.perf_counter()
    command = [sys.executable, "-m", "orchestrator", "report", str(results), f"out={page}"]
    subprocess.run(command, cwd=ROOT, check=True, capture_output=True)
    written_s = time.perf_counter() - began
    return written_s, statistics.median(seconds_to_draw(page) for _ in range(3))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", type=Path, metavar="CHECKOUT")
    if other := parser.parse_args().against:
        return against(other)
    figures = {}
    with tempfile.TemporaryDirectory() as name:
        results, page = Path(name, "results.jsonl"), Path(name, "report.html")
        print("| Records | MB | s | GiB | json and pandas, s | GiB |\n|---|---|---|---|---|---|")
        for count in (100_000, 30_000, 10_000):
            write(results, count)
            figures[count], baseline = (load(results, count, how) for how in LOADERS)
            cells = " | ".join(f"{value:.2f}" for value in (*figures[count], *baseline))
            print(f"| {count:,} | {results.stat().st_size / 1e6:.0f} | {cells} |", flush=True)
        print("\n| Cases | Writing, s | MB | Opening, s |\n|---|---|---|---|")
        for source in (SOURCE, results):
            written_s, open_s = report(source, page)
            count = source.read_bytes().count(b"\n")
            print(
                f"| {count:,} | {written_s:.1f} | {page.stat().st_size / 1e6:.1f} | {open_s:.2f} |"
            )
    seconds, gib = figures[100_000]
    linear = seconds <= LINEAR * 10 * figures[10_000][0]
    return int(not (seconds < LOAD_S and gib < LOAD_GIB and linear and open_s < OPEN_S))


if __name__ == "__main__":
    sys.exit(main())
