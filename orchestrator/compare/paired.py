"""Two sides in interleaved rounds, each launch in fresh processes, until the verdict is clear."""

import itertools
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from ..benchmarks.registry import cases_of
from ..display.units import plural
from ..errors import RequestError
from ..results import folder, journal
from ..results.files import save, to_json
from ..results.metrics import TIME
from ..results.records import SCHEMA
from .changes import UNCLEAR, Change
from .gate import Comparison, of_two_runs
from .policy import Policy, read_policy
from .sides import Side, readied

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
                say(_progress(rounds, result))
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
        return "the verdict was clear"
    return "another would not have fitted into budget_s" if late else None


def _plans(sides: Sequence[Side]) -> list[str]:
    """A line for each case of each side."""
    plans = ((side.name, side.call([*side.words, "dry_run=true"])) for side in sides)
    return [f"{name}: {line}" for name, plan in plans for line in plan.splitlines()]


def _about(side: Side) -> dict[str, object]:
    home = str(side.home.absolute())
    return {"name": side.name, "arguments": side.words, "python": side.python, "dir": home}


def _progress(rounds: int, result: Comparison) -> str:
    times = [change for change in result.changes if change.gate == TIME and change.factor]
    if len(times) == 1:
        interval = times[0].interval
        span = " ({:.3f} to {:.3f})".format(*interval) if interval else ""
        return f"round {rounds}: new takes {times[0].factor:.3f} of base's time{span}"
    clear = sum(change.verdict != UNCLEAR for change in times) if rounds >= MIN_ROUNDS else 0
    return f"round {rounds}: {clear} of {len(times)} cases are clear"
