"""Brings the ranks' logs together: which steps count, and what paused the others."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean, linear_regression, median

from msgspec import Struct

from ...measure.inputs import SAME_SIZE, scaled_flops
from ...results.metrics import Pause
from ...results.records import RankResult
from ...results.warnings import Notice, warning
from .timeline import LoopPart, StepLog, StepRow, pause_finder, pause_name

FEWEST_READINGS = 6
# A kind of pause, how many steps had it, and how long those took.
Paused = list[tuple[str, tuple[int, float]]]


class CountedStep(Struct):
    """`inference_flops` are of a forward without gradients. `unknown` operators lack a formula."""

    flops: int
    inference_flops: int
    size: int | None
    dtype: str | None
    unknown: list[str]


class RankLog(Struct):
    """`seen` are the parts of a step that the script has at all."""

    result: RankResult
    steps: StepLog
    seen: list[LoopPart]
    counted: list[CountedStep]


def merged(logs: Sequence[RankLog]) -> list[RankResult]:
    """Empty if no step was timed on all ranks. A pause of one rank holds up all of them."""
    rows = [{row.number: row for row in log.steps.rows} for log in logs]
    common = sorted(set(rows[0]).intersection(*rows))
    if not common:
        return []
    kinds = defaultdict[int, set[str]](set)
    for own in rows:
        pauses = pause_finder([own[number] for number in common])
        for number in common:
            kinds[number] |= pauses(own[number])
    timed = [number for number in common if not kinds[number]] or common
    paused = {number: pause_name(kinds[number]) for number in sorted({*common} - {*timed})}
    # Often one rank alone sees why all of them pause.
    dropped = max(
        (log.steps.dropped for log in logs),
        key=lambda own: sum(n * len(k) for k, (n, _) in own.items()),
    )
    return [
        _result(
            log,
            [own[n] for n in timed],
            [*dropped.items(), *((kind, (1, own[n].ms)) for n, kind in paused.items())],
        )
        for log, own in zip(logs, rows, strict=True)
    ]


def _result(log: RankLog, rows: list[StepRow], paused: Paused) -> RankResult:
    def series(*parts: LoopPart) -> list[float] | None:
        known = parts[0] in (*log.seen, LoopPart.OTHER)
        return [max(0.0, sum(row.parts_ms[p] for p in parts)) for row in rows] if known else None

    unseen = {LoopPart.INPUT, LoopPart.FORWARD} - {*log.seen}
    tokens, positions = _mean(rows, "tokens"), _mean(rows, "positions")
    flops, notices = _flops(log.counted, rows)
    on_gpu = log.result.device != "cpu"
    return log.result.warned(*notices, *_warnings(log.steps, rows)).replace(
        step_ms=[row.ms for row in rows],
        host_ms=[row.host_ms for row in rows],
        wait_ms=[max(0.0, row.parts_ms[LoopPart.WAIT]) for row in rows],
        data_wait_ms=series(LoopPart.INPUT),
        step_forward_ms=series(LoopPart.FORWARD),
        step_backward_ms=series(LoopPart.BACKWARD),
        step_optimizer_ms=series(LoopPart.OPTIMIZER),
        step_other_ms=series(LoopPart.OTHER, *unseen),
        starved_ms=fmean(row.starved_ms for row in rows) if on_gpu else None,
        samples_per_step=_mean(rows, "samples"),
        tokens_per_step=tokens,
        positions_per_step=positions,
        flops_per_step=flops,
        matmul_dtype=log.counted[0].dtype if log.counted else None,
        memory_growth_bytes=_growth(rows),
        pauses=_pauses(paused, median(row.ms for row in rows)),
    )


def _mean(rows: Sequence[StepRow], name: str) -> float | None:
    values = [getattr(row, name) for row in rows]
    return None if None in values else fmean(values)


def _flops(counted: list[CountedStep], rows: list[StepRow]) -> tuple[float | None, list[Notice]]:
    unknown = ", ".join(sorted({name for step in counted for name in step.unknown}))
    if unknown or not any(step.flops for step in counted):
        why = f"there is no formula for {unknown}" if unknown else "no matmul was seen"
        if not counted:
            why = "no untimed step was left to count them in. Give steps=N and warmup=1 or more"
        return None, [warning("flops_unknown", f"FLOPs and MFU are not given: {why}.")]
    inferences = _mean(rows, "inferences") or 0
    each = [
        step.flops + inferences * max(own.inference_flops for own in counted) for step in counted
    ]
    sizes = [step.size or 0 for step in counted]
    flops, notices = scaled_flops(
        round(fmean(each)), all(sizes) and fmean(sizes), _mean(rows, "size")
    )
    if not notices and max(each) > (1 + SAME_SIZE) * min(each):
        text = f"FLOPs vary from step to step. FLOPs and MFU use the mean of {len(each)} steps."
        notices = [warning("flops_vary", text)]
    return flops, notices


def _warnings(log: StepLog, rows: Sequence[StepRow]) -> Iterator[Notice]:
    if any(row.skipped for row in rows):
        text = "Loss scaling skipped the optimizer in some timed steps. Raise warmup."
        yield warning("optimizer_skipped", text)
    if any(row.samples is None for row in rows):
        text = (
            "Samples and tokens are not counted: the calls of the script's modules do not show "
            "its batches. You can state tokens_per_step."
        )
        yield warning("batches_unknown", text)
    if log.spacing > 1:
        text = (
            f"The statistics are those of a random sample, about 1 in {log.spacing} of the steps."
        )
        yield warning("steps_sampled", text, spacing=log.spacing)


def _growth(rows: Sequence[StepRow]) -> float | None:
    """In bytes per step. It is 0 unless each third of the readings lies above the one before."""
    readings = [(row.number, row.memory_bytes) for row in rows if row.memory_bytes is not None]
    if len(readings) < FEWEST_READINGS:
        return None
    numbers, sizes = zip(*readings, strict=True)
    third = len(sizes) // 3
    early, middle, late = sizes[:third], sizes[third:-third], sizes[-third:]
    if not (median(early) < median(middle) < median(late) and max(early) < min(late)):
        return 0.0
    return max(0.0, linear_regression(numbers, sizes).slope)


def _pauses(paused: Paused, step_ms: float) -> dict[str, Pause]:
    """A pause is what its step took beyond the usual one."""
    pauses: dict[str, Pause] = {}
    for kind, (count, ms) in paused:
        pause = pauses.setdefault(kind, Pause(count=0, seconds=0.0))
        pause["count"] += count
        pause["seconds"] += max(0.0, ms - count * step_ms) / 1e3
    return pauses
