"""Two sides in turns, each launch in fresh processes, until the verdict is clear."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from ..analysis.entries import entries_of
from ..analysis.stored import read_records
from ..analysis.units import plural
from ..errors import RequestError
from ..launch.lifetime import die_with_parent, stop_process
from ..records import folder, journal
from ..records.files import to_json
from ..records.result import SCHEMA
from .changes import UNCLEAR
from .gate import Comparison, of_two_runs
from .policy import Policy

MIN_ROUNDS = 3
# What a run imports, and the packages that bring it.
_NEEDED = {
    "torch": "torch", "hydra": "hydra-core", "pandas": "pandas", "scipy": "scipy", "rich": "rich",
    "psutil": "psutil", "pynvml": "nvidia-ml-py",
}  # fmt: skip
_PROBE = (
    "import sys, importlib.util as u; print(sys.version_info >= (3, 11), "
    "*(name for name in sys.argv[1:] if u.find_spec(name) is None))"
)


@dataclass(frozen=True)
class Side:
    """`words` are those of a command that runs it alone, in the folder `home`."""

    name: str
    words: Sequence[str]
    python: str = sys.executable
    home: Path = Path()


def run_in_turns(
    sides: Sequence[Side],
    out: str | None,
    policy: Policy,
    budget_s: float,
    say: Callable[[str], None],
) -> tuple[Comparison, Path]:
    """A round that has begun is finished. None begins that the last one's length would not fit."""
    deadline = time.monotonic() + budget_s
    folder.check_free(out)
    with _launcher() as launcher:
        plans(sides, launcher)
        about = to_json({"schema": SCHEMA, "sides": list(map(_about, sides))}, indent=2) + "\n"
        for side in sides if out else ():
            folder.check_free(str(Path(str(out), side.name)))
        with folder.claim(out, folder.PAIRED, about) as path:
            rounds = 0
            while True:
                began = time.monotonic()
                # Every second round goes backwards, so that a drift favours neither side.
                for side in sides[:: -1 if rounds % 2 else 1]:
                    launcher.launch(side, path.absolute() / side.name, rounds)
                rounds, now = rounds + 1, time.monotonic()
                result = compare_rounds(path, policy)
                say(_progress(rounds, result))
                if why := _why_stop(result, rounds, now + (now - began) > deadline):
                    note = f"It stopped after {plural(rounds, 'round')}, as {why}."
                    return replace(result, notes=[note, *result.notes]), path


def dry_run(sides: Sequence[Side]) -> list[str]:
    with _launcher() as launcher:
        return plans(sides, launcher)


def plans(sides: Sequence[Side], launcher: "_Launcher") -> list[str]:
    """A line for each case of each side. Refuses a side before the other has spent any time."""
    for side in sides:
        _check_python(side)
    return [
        f"{side.name}: {line}"
        for side in sides
        for line in launcher.call(side, [*side.words, "dry_run=true"]).splitlines()
    ]


def compare_rounds(path: Path, policy: Policy) -> Comparison:
    base, new = (entries_of(read_records(path / name), str(path / name)) for name in folder.SIDES)
    if not (base and new):
        raise RequestError(f"{path} has no finished round.")
    return of_two_runs(base, new, policy, in_rounds=True)


def _about(side: Side) -> dict[str, object]:
    return vars(side) | {"home": str(side.home.absolute())}


def _why_stop(result: Comparison, rounds: int, late: bool) -> str | None:
    times = [c for row in result.rows for c in row.changes if c.metric == "time" and c.ratio]
    if not times:
        return "no case has a time on both sides"
    waited_for = [
        change
        for row in result.rows
        for change in row.changes
        if change.metric == "time" and change.ratio and row.gates("time")
    ]
    if rounds >= MIN_ROUNDS and all(change.verdict != UNCLEAR for change in waited_for or times):
        return "the verdict on time was clear"
    return "another would not have fitted into budget_s" if late else None


def _progress(rounds: int, result: Comparison) -> str:
    times = [change for change in result.changes if change.metric == "time" and change.factor]
    if len(times) == 1:
        interval = times[0].interval
        span = " ({:.3f} to {:.3f})".format(*interval) if interval else ""
        return f"round {rounds}: new takes {times[0].factor:.3f} of base's time{span}"
    clear = sum(change.verdict != UNCLEAR for change in times) * (rounds >= MIN_ROUNDS)
    return f"round {rounds}: {clear} of {len(times)} cases are clear"


def _check_python(side: Side) -> None:
    key = f"{side.name}.python={side.python}"
    try:
        command = [side.python, "-c", _PROBE, *_NEEDED]
        answer = subprocess.run(command, capture_output=True, text=True, timeout=60).stdout.split()
    except (OSError, subprocess.TimeoutExpired) as error:
        raise RequestError(f"{key} does not start: {error}.") from None
    if answer[:1] != ["True"]:
        raise RequestError(f"{key} is not Python 3.11 or later.")
    if lacking := [_NEEDED[name] for name in answer[1:] if name in _NEEDED]:
        install = shlex.join([side.python, "-m", "pip", "install", *lacking])
        raise RequestError(f"{key} lacks packages that a run needs. Run: {install}")


@dataclass(frozen=True)
class _Launcher:
    """`root` holds this very package and nothing else, so both sides measure in the same way."""

    root: Path

    def launch(self, side: Side, path: Path, replicate: int) -> None:
        again = ["resume", str(path), f"replicates={replicate + 1}"]
        said = self.call(side, again if replicate else [*side.words, f"out={path}"])
        if not journal.is_in(path):
            raise RequestError(f"The {side.name} side wrote no results. {said}")

    def call(self, side: Side, words: Sequence[str]) -> str:
        """What the command printed. A case that fails is in its records, and no error here."""
        paths = {"PYTHONPATH": str(self.root), "PATH": str(Path(side.python).parent)}
        environ = os.environ | {
            name: os.pathsep.join(filter(None, [first, os.getenv(name)]))
            for name, first in paths.items()
        }
        with subprocess.Popen(
            [side.python, "-P", "-m", "orchestrator", *words],
            cwd=side.home,
            env=environ,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            # Ctrl-C comes to this process alone, which then ends that one in order.
            start_new_session=True,
            preexec_fn=partial(die_with_parent, os.getpid(), signal.SIGTERM),
        ) as process:
            try:
                printed, complaint = (b.decode(errors="replace") for b in process.communicate())
            finally:
                if process.poll() is None:
                    stop_process(process)
        if process.returncode not in (0, 1) or "Traceback (most recent call last)" in complaint:
            last = complaint.strip().rpartition("error: ")[2] or f"status {process.returncode}"
            raise RequestError(f"On the {side.name} side: {last}")
        return printed


@contextmanager
def _launcher() -> Iterator[_Launcher]:
    with tempfile.TemporaryDirectory(prefix="orchestrator-paired-") as root:
        Path(root, "orchestrator").symlink_to(Path(__file__).parents[1].absolute())
        yield _Launcher(Path(root))


def find_python(text: str, key: str) -> str:
    """An interpreter, or the one of an environment's folder. A link is not followed."""
    path = Path(text).expanduser()
    found = shutil.which(path / "bin" / "python" if path.is_dir() else path)
    if found is None:
        raise RequestError(f"{key}={text} is neither a Python nor the folder of an environment.")
    return str(Path(found).absolute())
