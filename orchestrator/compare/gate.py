"""A whole comparison, and whether it passes."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import NamedTuple

from ..benchmarks.cases import CaseResults, Cases
from ..benchmarks.changes import ASSUMED_CPU_TIME, ASSUMED_GPU_TIME, UNCLEAR, Change, Pair
from ..benchmarks.labels import SAMPLING, among, differences, labels, stable_labels
from ..display.text import abridged, joined, plural
from ..results.metrics import TIME
from . import environments, matching
from .cases import CaseName, ComparedCase, judged
from .environments import HARDWARE, Difference
from .matching import Matching
from .policy import Policy

# One more failure among five launches may be chance, and two more are not taken for it.
_MORE_OFTEN = 0.3


class GateOutcome(StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    INCONCLUSIVE = "inconclusive"


class Listed(NamedTuple):
    name: str
    label: str
    detail: str


@dataclass(frozen=True)
class Comparison:
    base: str
    new: str
    rows: Sequence[ComparedCase]
    newly_failing: Sequence[Listed]
    missing: Sequence[Listed]
    # Cases with nothing to be compared with, which never fail the gate.
    others: Sequence[Listed]
    # In the settings of the whole sides, and in their environments.
    differences: Sequence[Difference]
    notes: Sequence[str] = ()
    # Why the exit status is 1. None if there is no gate.
    violations: Sequence[str] | None = None
    outcome: GateOutcome | None = None
    # Why it cannot be called passed, whether or not it has failed.
    doubts: Sequence[str] = ()

    @property
    def changes(self) -> list[Change]:
        return [change for row in self.rows for change in row.changes]

    @property
    def tally(self) -> dict[str, Counter[str]]:
        """For each metric, how often each verdict was given."""
        found: dict[str, Counter[str]] = {}
        for change in self.changes:
            found.setdefault(change.gate.name, Counter())[change.verdict] += 1
        return found


def of_two_runs(base: Cases, new: Cases, policy: Policy, in_rounds: bool = False) -> Comparison:
    found = matching.across(base, new, on_purpose=in_rounds)
    unlike = [p for p in found.pairs if p.base.id != p.new.id and p.base.good and p.new.good]
    apart = _apart(unlike) if found.loose and unlike else []
    result = _compared(found, policy, in_rounds, [d.name for d in apart], base[0].run, new[0].run)
    result = replace(result, differences=[*apart, *result.differences])
    violations = list(_violations(result, policy))
    if found.loose and not in_rounds:
        note = "No case is on both sides. Cases were paired across the settings that differ."
        result = replace(result, notes=[note, *result.notes])
        if "missing" in policy.fail_on:
            violations.append("no case of the base was run again")
    return _gated(_with_gaps(result, {"base run": base, "new run": new}), violations, policy, new)


def along_an_axis(
    entries: Cases, axis: str, baseline: str | None, policy: Policy | None
) -> Comparison:
    """That one strategy is slower than another is no regression, unless a policy says so."""
    found, value = matching.along(entries, axis, baseline)
    intended, base = [axis], f"{axis}={value}"
    if axis == "network" and found.pairs:
        # Its stored value is a hash of these.
        intended = list(
            dict.fromkeys(k for own in entries for k in own.shown if among(k, ["network."]))
        )
        rest = {key for own in entries for key in own.shown} - {*intended}
        names = dict(zip(entries, labels(entries, hidden=rest), strict=True))
        base = " or ".join(dict.fromkeys(names[pair.base] for pair in found.pairs))
    sides = f"{base} in {entries[0].run}", f"every other {axis}"
    result = _compared(found, policy or Policy(), False, intended, *sides, one_run=True)
    result = _with_gaps(result, {"run": entries})
    if policy is None:
        return result
    return _gated(result, list(_violations(result, policy)), policy, entries)


def _with_gaps(result: Comparison, runs: Mapping[str, Cases]) -> Comparison:
    gaps = ((name, cases[0].unfinished) for name, cases in runs.items())
    notes = [
        joined(
            f"The {name} is incomplete.",
            own.text,
            own.absent and f"It lacks {abridged(own.absent, 3, '; ')}.",
        )
        for name, own in gaps
        if own
    ]
    return replace(result, notes=[*notes, *result.notes])


def _gated(result: Comparison, violations: list[str], policy: Policy, new: Cases) -> Comparison:
    doubts = []
    if suspects := sum(bool(row.suspects) for row in result.rows):
        cases = plural(suspects, "undecided case looks", "undecided cases look")
        doubts.append(f"{cases} worse than the threshold allows")
    if new[0].unfinished:
        doubts.append("the run is incomplete")
    outcome = GateOutcome.INCONCLUSIVE if doubts else GateOutcome.PASSED
    if violations:
        outcome = GateOutcome.FAILED
    elif "inconclusive" in policy.fail_on:
        violations = doubts
    return replace(result, violations=violations, outcome=outcome, doubts=doubts)


def _compared(
    found: Matching,
    policy: Policy,
    in_rounds: bool,
    intended: list[str],
    base: str,
    new: str,
    one_run: bool = False,
) -> Comparison:
    entries = [*(pair.new for pair in found.pairs), *found.only_new, *found.only_base]
    # The baselines take part, so that a label has the axis even if it has only one other value.
    entries += [pair.base for pair in found.pairs] if one_run else []
    label = dict(zip(entries, map(CaseName, labels(entries), stable_labels(entries)), strict=True))
    failing, missing, others = list[Listed](), list[Listed](), list[Listed]()
    for before, after in (*found.pairs, *((None, entry) for entry in found.only_new)):
        if before is None and after.trial:
            continue
        if _fails_anew(before, after):
            failing.append(Listed(*label[after], _failure(after)))
        elif before is None:
            others.append(Listed(*label[after], _state(after, "no counterpart")))
        elif before.good and not after.good:
            missing.append(Listed(*label[after], _state(after, "")))
        elif not before.good:
            states = f"Base {_state(before, '')} New {_state(after, 'ok.')}"
            others.append(Listed(*label[after], states))
    missing += [Listed(*label[e], "not run") for e in found.only_base if e.good and not e.trial]
    sound = [pair for pair in found.pairs if pair.base.good and pair.new.good]
    rows = judged(sound, [label[pair.new] for pair in sound], policy, in_rounds, intended)
    result = Comparison(base, new, rows, failing, missing, others, environments.differences(sound))
    return replace(result, notes=[*_notes(result, in_rounds), *_idle_rules(policy, entries)])


def _fails_anew(before: CaseResults | None, after: CaseResults) -> bool:
    """A case that failed before counts if it fails in a new way, or far more often."""
    if before is None or not (after.failed and before.failed):
        return bool(after.failed)
    kinds = {r.status for r in after.failed} - {r.status for r in before.failed}
    if not before.good:
        return "incorrect" in kinds
    was, now = (len(side.failed) / len(side.records) for side in (before, after))
    return bool(kinds) or not after.good or now - was > _MORE_OFTEN


def _failure(entry: CaseResults) -> str:
    first, count = entry.failed[0], len(entry.failed)
    often = count < len(entry.records) and f"in {count} of {len(entry.records)} launches"
    return f"{joined(first.status, often)}: {first.reason}"


def _state(entry: CaseResults, if_ok: str) -> str:
    return if_ok if entry.good else f"{entry.first.status}: {entry.first.reason}"


def _apart(pairs: Sequence[Pair]) -> list[Difference]:
    """The settings in which every pair differs in the same way."""
    sides = [(base.shown, new.shown) for base, new in pairs]
    return [
        Difference(key, *values.pop())
        for key in differences(*sides[0], (*SAMPLING, "global_batch_size", "network.id"))
        if len(values := {(a.get(key, "null"), b.get(key, "null")) for a, b in sides}) == 1
    ]


def _violations(result: Comparison, policy: Policy) -> Iterator[str]:
    rows = result.rows
    gated = ([own for own in row.changes if row.gates(own.gate.name)] for row in rows)
    # The key of `fail_on` that each needs, if any.
    counts = (
        (None, "regressed", sum(row.regressed for row in rows)),
        (None, "newly failing", len(result.newly_failing)),
        ("missing", "missing", len(result.missing)),
        ("cant_tell", "undecided", sum(any(c.verdict == UNCLEAR for c in own) for own in gated)),
        ("changed_loss", "with a changed loss", sum(r.gates("loss") for r in rows if r.loss)),
    )
    for key, what, count in counts:
        if count and (key is None or key in policy.fail_on):
            yield f"{plural(count, 'case')} {what}"
    if "different_hardware" in policy.fail_on and _other_hardware(result):
        yield "the hardware differs"
    if not result.changes:
        yield "nothing could be compared"


def _other_hardware(result: Comparison) -> bool:
    return any(difference.name in HARDWARE for difference in result.differences)


def _notes(result: Comparison, in_rounds: bool) -> Iterator[str]:
    if _other_hardware(result):
        yield "The hardware differs, so a change need not come from the code."
    times = [change for change in result.changes if change.gate == TIME and change.ratio]
    lone = sum(change.launches == (1, 1) for change in times)
    if lone:
        yield (
            f"One replicate proves little, and {plural(lone, 'case has', 'cases have')} only one "
            "on each side. Launches differ by more than the steps of one launch show, so there is "
            "no interval. Only a change far beyond an assumed noise is called: "
            f"{ASSUMED_GPU_TIME:.0%} a launch on a GPU, {ASSUMED_CPU_TIME:.0%} on the CPU. "
            + ("Raise budget_s." if in_rounds else "Use replicates=5, or the command paired.")
        )
    elif any(change.verdict == UNCLEAR for change in times):
        more = "A larger budget_s" if in_rounds else "More replicates"
        yield f"{more} or a higher threshold would settle the times that say {UNCLEAR}."
    if any(row.pair.new.trial for row in result.rows):
        yield "Of a search, only the trials that both sides made are compared."
    resident = (r.pair for r in result.rows if r.pair.new.metric("memory") == "peak_resident_bytes")
    if any(record.reused_workers for pair in resident for side in pair for record in side.good):
        yield "On the CPU, a model's memory includes what earlier cases left in its workers."


def _idle_rules(policy: Policy, entries: Cases) -> Iterator[str]:
    for number, rule in enumerate(policy.cases, start=1):
        if not any(rule.applies(entry.id, entry.settings) for entry in entries):
            yield f"Rule {number} of the policy matches no case."
