"""Why one case is slower or larger than another: the largest measured cause, and its settings."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from statistics import fmean

from ..display.text import abridged, amount, duration, joined, plural
from .cases import CaseResults, Mark
from .changes import Pair, work_of
from .labels import DERIVED, SAMPLING, among, differences

# The settings that can move each part of a step. A name that ends in a dot stands for a group.
_BATCH = ("batch_size", "grad_accum", "seq_len")
_WORKLOAD = ("script.", "script_args", "model.")
_SHARDING = ("strategy.", "world_size", "precision.", *_WORKLOAD)
COMMUNICATION_KEYS = (*_SHARDING, "grad_accum", "network.", "env.")
BUBBLE_KEYS = ("strategy.", "grad_accum", "network.")
_INPUT = (*_WORKLOAD, *_BATCH, "world_size")
_HOST = ("executor.", "strategy.", "optimizer_impl", *_BATCH, *_WORKLOAD)
_OPTIMIZER = ("optimizer.", "optimizer_impl", "grad_clip", *_SHARDING)
_RECOMPUTATION = ("checkpointing", "checkpoint_every")
_KERNELS = (*_HOST, "world_size", "precision.", "env.", *_RECOMPUTATION)
_MEMORY = {
    "parameters": ("parameter_bytes", _SHARDING),
    "gradients": ("gradient_bytes", _SHARDING),
    "optimizer state": ("optimizer_bytes", _OPTIMIZER),
    "activations": ("activation_bytes", _KERNELS),
    "the KV cache": ("kv_cache_bytes", ("new_tokens", *_BATCH, *_SHARDING)),
}
# A part is not called the cause unless it accounts for this share of the difference.
_LEAST_SHARE = 0.25
# Past this multiple of the difference, other parts clearly offset it.
_OFFSET = 1.1
# More GPUs are the cause if, with perfect scaling, they would close this share of the gap.
_BY_RANKS = 0.5
_MOST_KEYS = 4


@dataclass(frozen=True)
class Cause:
    """One part's time or memory, on the worse side and on the better one."""

    name: str
    worse: float
    better: float
    keys: Collection[str]
    evidence: str = ""
    # The part that was timed, if the name is what lengthens it.
    timed: str = ""


def why_slower(slow: CaseResults, fast: CaseResults) -> str | None:
    """Values stand in that order. None if no measurement and no setting could say why."""
    sides = Pair(slow, fast)
    communication = _communication(sides)
    causes = [*filter(None, [communication]), *_parts(sides)]
    # The rest of a step is known to be compute only once the other parts are known.
    if causes and (communication or all(side.case.processes == 1 for side in sides)):
        worse, better = sum(own.worse for own in causes), sum(own.better for own in causes)
        causes.append(compute_cause(sides, slow.time - worse, fast.time - better))
    causes = causes or list(_generation_parts(sides))
    if found := explained(sides, causes, slow.time, fast.time, "measured"):
        return found
    # Only models have parts, and settings that say how they are run.
    if "strategy" not in slow.settings or not (keys := _differing(sides, None)):
        return None
    can_measure = slow.case.phase != "generate" and not all(side.case.breakdown for side in sides)
    advice = can_measure and "breakdown=true measures the parts of a step."
    return joined(f"No measured part of the step explains it. Settings: {keys}.", advice)


def explained(
    sides: Pair, causes: Iterable[Cause], slow_ms: float, fast_ms: float, basis: str
) -> str | None:
    """The cause that adds most to the slower side's step. `basis` says how they are known."""
    (work, other_work), _ = work_of(sides)
    scale = work / other_work
    gap = slow_ms - fast_ms * scale
    if gap <= 0:
        return None
    if (share := _share_of_gpus(sides)) and slow_ms * (1 - share) >= _BY_RANKS * gap:
        slow, fast = (side.case.world_size for side in sides)
        efficiency = f"{share * slow_ms / (fast_ms * scale):.0%}"
        apart = basis == "measured" and sides.base.case.emulation
        return (
            f"The largest {basis} cause is the number of GPUs: {slow:,} against {fast:,}. Scaling "
            f"efficiency between them is {efficiency}{' without communication' if apart else ''}."
        )
    cause = max(causes, key=lambda own: own.worse - own.better * scale, default=None)
    if cause is None or cause.worse - cause.better * scale < _LEAST_SHARE * gap:
        return None
    times = f"{duration(cause.worse)} against {duration(cause.better * scale)}"
    times = joined(cause.timed and f"{cause.timed} takes", times)
    per = f"per {sides.base.step_name}" if scale == 1 else "for the same number of samples"
    whole = f"and the whole gap is {duration(gap)}"
    if cause.worse - cause.better * scale > _OFFSET * gap:
        whole = f"which other parts reduce to a gap of {duration(gap)}"
    return _told(sides, cause, basis, f"{times} {per}, {whole}")


def _share_of_gpus(sides: Pair) -> float | None:
    """The slower side's GPUs over the faster one's. CPU ranks only divide the same cores."""
    if any(side.case.device == "cpu" or Mark.SHARED_GPU in side.marks for side in sides):
        return None
    # Nothing says that a collective, or a script without counts, shares one job among its ranks.
    if not all(side.case.global_batch_size or side.summary.samples_per_s for side in sides):
        return None
    return sides.base.case.world_size / sides.new.case.world_size


def why_larger(large: CaseResults, small: CaseResults) -> str | None:
    causes = [
        Cause(name, one, other, keys)
        for name, (field, keys) in _MEMORY.items()
        if (one := large.summary.value(field)) is not None
        and (other := small.summary.value(field)) is not None
    ]
    gap = (large.memory or 0) - (small.memory or 0)
    cause = max(causes, key=lambda own: own.worse - own.better, default=None)
    if cause is None or cause.worse - cause.better < _LEAST_SHARE * gap:
        return None
    sizes = f"{amount(round(cause.worse))} against {amount(round(cause.better))}"
    return _told(Pair(large, small), cause, "measured", sizes)


def compute_cause(sides: Pair, worse_ms: float, better_ms: float) -> Cause:
    """Named after recomputation or precision only where the settings leave no other cause."""
    keys = [key for key in differences(sides.base.shown, sides.new.shown) if among(key, _KERNELS)]
    name = "compute"
    if keys and all(among(key, _RECOMPUTATION) for key in keys):
        name = "recomputation"
    elif keys and all(among(key, ["precision."]) for key in keys):
        name = "precision"
    elif _recomputes(sides):
        return Cause("recomputation", *_backward_ms(sides), _RECOMPUTATION, timed="backward")
    timed = "" if name == "compute" else "compute"
    if not timed and [_host_ms(side) for side in sides].count(None) == 1:
        name = "compute or host time"
    return Cause(name, max(0.0, worse_ms), max(0.0, better_ms), _KERNELS, timed=timed)


def _backward_ms(sides: Pair) -> tuple[float, float]:
    return sides.base.summary.backward_ms or 0.0, sides.new.summary.backward_ms or 0.0


def _recomputes(sides: Pair) -> bool:
    """Recomputation lengthens the backward and leaves the forward as it is."""
    forward = [side.summary.forward_ms for side in sides]
    if sides.base.case.checkpointing in (None, "none", sides.new.case.checkpointing):
        return False
    if not (forward[0] and forward[1]) or any(side.case.processes > 1 for side in sides):
        return False
    worse, better = _backward_ms(sides)
    return worse - better * forward[0] / forward[1] > (sides.base.time - sides.new.time) / 2


def traffic(sides: Pair) -> str:
    """The counts and bytes of both sides' collectives, if they were counted."""
    told = []
    for side in sides:
        if (kinds := side.summary.collectives) is None and side.case.world_size > 1:
            return ""
        count, sent = (
            sum(own[key] for own in (kinds or {}).values()) for key in ("count", "bytes")
        )  # type: ignore[literal-required]
        told.append(f"{plural(count, 'collective')} of {amount(sent)} in all" if count else "none")
    return f"A step has {told[0]} against {told[1]}."


def _communication(sides: Pair) -> Cause | None:
    """By the best method that both sides have. A lone process has none."""
    if all(side.case.processes == 1 for side in sides):
        return None
    for name, read in (
        ("exposed communication", _exposed_ms),
        ("waiting in collectives", _wait_ms),
    ):
        one, other = (0.0 if side.case.processes == 1 else read(side) for side in sides)
        if one is not None and other is not None:
            return Cause(name, max(0.0, one), max(0.0, other), COMMUNICATION_KEYS, traffic(sides))
    return None


def _exposed_ms(case: CaseResults) -> float | None:
    return case.summary.exposed_ms


def _wait_ms(case: CaseResults) -> float | None:
    """Of the rank that waits least, since the others also wait for that rank."""
    waits = [[rank.wait_ms for rank in record.ranks] for record in case.good]
    if not all(own and all(own) for own in waits):
        return None
    return fmean(min(fmean(steps or ()) for steps in own) for own in waits)


def _host_ms(case: CaseResults) -> float | None:
    """In which the GPU is idle, and not for lack of input."""
    s = case.summary
    if s.gpu_busy_share is None:
        return s.other_ms if s.forward_ms is not None else None
    return max(0.0, case.time * (1 - s.gpu_busy_share) - (s.data_wait_ms or 0))


def _parts(sides: Pair) -> Iterator[Cause]:
    one, other = (side.summary for side in sides)
    # A step without a loader waits for no input, and one without a pipeline has no bubble.
    if one.data_wait_ms or other.data_wait_ms:
        yield Cause("input wait", one.data_wait_ms or 0, other.data_wait_ms or 0, _INPUT)
    if one.compute_ms and other.compute_ms and (one.bubble_ms or other.bubble_ms):
        yield Cause("the pipeline bubble", one.bubble_ms or 0, other.bubble_ms or 0, BUBBLE_KEYS)
    if one.optimizer_ms is not None and other.optimizer_ms is not None:
        yield Cause("the optimizer", one.optimizer_ms, other.optimizer_ms, _OPTIMIZER)
    worse, better = map(_host_ms, sides)
    if worse is not None and better is not None:
        yield Cause("host time", worse, better, _HOST)


def _generation_parts(sides: Pair) -> Iterator[Cause]:
    one, other = (side.summary.ttft_ms for side in sides)
    if one and other:
        keys = (*_KERNELS, "new_tokens")
        yield Cause("the prefill", one, other, keys)
        yield Cause("decoding", sides.base.time - one, sides.new.time - other, keys)


def _told(sides: Pair, cause: Cause, basis: str, values: str) -> str:
    keys = _differing(sides, cause.keys)
    return joined(
        f"The largest {basis} cause is {cause.name}: {values}.",
        cause.evidence,
        keys and f"Settings: {keys}.",
    )


def _differing(sides: Pair, candidates: Collection[str] | None) -> str:
    """Beside two strategies, it names the options that were changed, or whose defaults differ."""
    one, other = (side.shown for side in sides)
    shared = [key for key in one if key in other and one[key] != other[key]]
    changed = [key for side in sides for key in side.changed]
    values = {
        key: (sides.base.value_of(key), sides.new.value_of(key))
        for key in (*differences(one, other), *shared, *changed)
    }
    keys = [key for key, (a, b) in values.items() if a != b and key not in SAMPLING]
    keys = [key for key in keys if candidates is None or among(key, candidates)]
    typed = {key for side in sides for key in side.typed}
    # The others only follow from these.
    keys = [key for key in keys if key in typed or (key in shared and key not in DERIVED)] or keys
    told = [f"{key}={values[key][0]} against {values[key][1]}" for key in keys]
    return abridged(told, _MOST_KEYS)
