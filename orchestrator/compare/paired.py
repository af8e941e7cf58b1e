"""Two sides in interleaved rounds, each launch in fresh processes, until there is a verdict."""

import itertools
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from ..benchmarks.changes import UNCLEAR, Change
from ..benchmarks.registry import cases_of
from ..display.text import plural
from ..errors import RequestError
from ..launch.lifetime import die_with_parent, stop_process
from ..results import folder, journal
from ..results.files import save, to_json
from ..results.metrics import TIME
from ..results.records import SCHEMA
from ..workloads.userfiles import user_path
from .gate import Comparison, of_two_runs
from .policy import Policy, read_policy

# What a run imports, and the packages that bring it.
_NEEDED = {
    "torch": "torch", "hydra": "hydra-core", "pandas": "pandas", "scipy": "scipy", "rich": "rich",
    "psutil": "psutil", "pynvml": "nvidia-ml-py", "msgspec": "msgspec", "bs4": "beautifulsoup4",
}  # fmt: skip
_PROBE = (
    "import json, sys, importlib.util as u; print(json.dumps([sys.version_info >= (3, 11), "
    "[name for name in sys.argv[1:] if u.find_spec(name) is None], sys.path[1:]]))"
)


@dataclass(frozen=True)
class Side:
    """`words` are those of a command that runs it alone, in the folder `home`."""

    name: str
    words: Sequence[str]
    python: str = sys.executable
    home: Path = Path()
    # What goes in front of its module path.
    path: Sequence[str] = ()

    def launch(self, out: Path, replicate: int) -> None:
        # A suite may ask for replicates of its own, which would not be interleaved.
        words = ["resume", str(out)] if replicate else [*self.words, f"out={out}"]

        def recorded() -> bool:
            return any(record.replicate == replicate for record in journal.gather(out))

        # A case that fails is in the records, and no error here.
        self.call([*words, f"replicates={replicate + 1}"], failure_is_fine=recorded)

    def call(self, words: Sequence[str], failure_is_fine: Callable[[], bool] = bool) -> str:
        """What the command printed."""
        paths = {"PYTHONPATH": self.path, "PATH": [str(Path(self.python).parent)]}
        environ = os.environ | {
            name: os.pathsep.join(filter(None, [*first, os.getenv(name)]))
            for name, first in paths.items()
        }
        with subprocess.Popen(
            [self.python, "-P", "-m", "orchestrator", *words],
            cwd=self.home,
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
        if process.returncode and not (process.returncode == 1 and failure_is_fine()):
            last = complaint.strip().rpartition("error: ")[2] or f"status {process.returncode}"
            raise RequestError(f"On the {self.name} side: {last}")
        return printed


@contextmanager
def readied(base: Side, new: Side) -> Iterator[list[Side]]:
    """Both run this very package, so they measure in the same way, and each its own checkout."""
    with tempfile.TemporaryDirectory(prefix="orchestrator-paired-") as root:
        Path(root, "orchestrator").symlink_to(Path(__file__).parents[1].absolute())
        yield [
            replace(side, path=[root, *_own_copies(_module_path(side), side, other)])
            for side, other in ((base, new), (new, base))
        ]


def find_python(text: str, key: str) -> str:
    """An interpreter, or the one of an environment's folder. A link is not followed."""
    path = user_path(text)
    found = shutil.which(path / "bin" / "python" if path.is_dir() else path)
    if found is None:
        raise RequestError(f"{key}={text} is neither a Python nor the folder of an environment.")
    return str(Path(found).absolute())


def _module_path(side: Side) -> list[str]:
    """Refuses a Python that could not run a case."""
    key, command = f"{side.name}.python={side.python}", [side.python, "-c", _PROBE, *_NEEDED]
    try:
        done = subprocess.run(command, cwd=side.home, capture_output=True, timeout=60)
        recent, lacking, path = json.loads(done.stdout.splitlines()[-1])
    except (OSError, subprocess.TimeoutExpired) as error:
        raise RequestError(f"{key} does not start: {error}.") from None
    except (ValueError, IndexError, TypeError):
        recent = False
    if not recent:
        raise RequestError(f"{key} is not Python 3.11 or later.")
    if lacking:
        install = shlex.join([side.python, "-m", "pip", "install", *(_NEEDED[n] for n in lacking)])
        raise RequestError(f"{key} lacks packages that a run needs. Run: {install}")
    return path


def _own_copies(path: Sequence[str], side: Side, other: Side) -> Iterator[str]:
    """PYTHONPATH or `pip install -e` may lead into the other checkout. Both would run that."""
    mine, theirs = side.home.resolve(), other.home.resolve()
    for entry in (Path(entry).resolve() for entry in path if not entry.endswith("-packages")):
        already = entry.is_relative_to(mine) and mine.is_relative_to(theirs)
        if entry.is_relative_to(theirs) and not already:
            yield from [str(copy)] if (copy := mine / entry.relative_to(theirs)).is_dir() else ()


MIN_ROUNDS = 3


def run_rounds(
    base: Side,
    new: Side,
    out: str | None,
    policy_file: Path | None,
    budget_s: float,
    say: Callable[[str], None],
) -> Comparison:
    """A round that has begun is finished. None begins that the last one's length would not fit."""
    deadline = time.monotonic() + budget_s
    policy = Policy() if policy_file is None else read_policy(policy_file)
    for name in ("", *folder.SIDES) if out else ():
        folder.check_free(str(Path(str(out), name)))
    about = to_json({"schema": SCHEMA, "sides": [_about(base), _about(new)]}, indent=2) + "\n"
    with readied(base, new) as sides:
        # A bad side is refused before the other has spent any time.
        _plans(sides)
        with folder.claim(out, folder.PAIRED, about) as path:
            if policy_file is not None:
                save(path / folder.PAIRED_POLICY, policy_file.read_bytes())
            say(f"Results will be in {path}")
            for rounds in itertools.count(1):
                began = time.monotonic()
                # Every second round goes backwards, so that a drift favours neither side.
                for side in sides[:: 1 if rounds % 2 else -1]:
                    side.launch(path.absolute() / side.name, rounds - 1)
                result, now = compare_rounds(path, policy), time.monotonic()
                say(progress_line(rounds, result))
                if why := why_stop(result, policy, rounds, late=now + (now - began) > deadline):
                    break
    note = f"It stopped after {plural(rounds, 'round')}, as {why}."
    return replace(result, notes=[note, *result.notes])


def dry_run(base: Side, new: Side) -> list[str]:
    with readied(base, new) as sides:
        return _plans(sides)


def compare_rounds(path: Path, policy: Policy | None = None) -> Comparison:
    """By default under the policy that it ran with."""
    if policy is None:
        kept = path / folder.PAIRED_POLICY
        policy = read_policy(kept) if kept.exists() else Policy()
    base, new = (cases_of(journal.read(path / name), str(path / name)) for name in folder.SIDES)
    if not (base and new):
        raise RequestError(f"{path} has no finished round.")
    return of_two_runs(base, new, policy, in_rounds=True)


def why_stop(result: Comparison, policy: Policy, rounds: int, late: bool) -> str | None:
    def awaited(change: Change) -> bool:
        """A cold compile happens once, and more rounds tell nothing about it."""
        if change.ratio is None or change.ratio.basis == "assumed" or change.verdict != UNCLEAR:
            return False
        return change.gate == TIME or change.suspect or "cant_tell" in policy.fail_on

    if not any(change.gate == TIME and change.ratio for change in result.changes):
        return "no case has a time on both sides"
    gated = [c for row in result.rows for c in row.changes if row.gates(c.gate.name)]
    if rounds >= MIN_ROUNDS and not any(map(awaited, gated or result.changes)):
        return "every time had a verdict"
    return "another would not have fitted into budget_s" if late else None


def _plans(sides: Sequence[Side]) -> list[str]:
    """A line for each case of each side."""
    plans = ((side.name, side.call([*side.words, "dry_run=true"])) for side in sides)
    return [f"{name}: {line}" for name, plan in plans for line in plan.splitlines()]


def _about(side: Side) -> dict[str, object]:
    home = str(side.home.absolute())
    return {"name": side.name, "arguments": side.words, "python": side.python, "dir": home}


def progress_line(rounds: int, result: Comparison) -> str:
    times = [change for change in result.changes if change.gate == TIME and change.factor]
    if len(times) == 1:
        interval = times[0].interval
        span = " ({:.3f} to {:.3f})".format(*interval) if interval else ""
        return f"round {rounds}: new takes {times[0].factor:.3f} of base's time{span}"
    decided = [own.verdict for own in times if own.verdict != UNCLEAR and rounds >= MIN_ROUNDS]
    counts = [*Counter(decided).most_common(), ("undecided", len(times) - len(decided))]
    told = ", ".join(f"{count} {verdict}" for verdict, count in counts if count)
    return f"round {rounds}: {told or 'no case has a time on both sides'}"
