"""From the emulation of a few micro-batches on one pipeline rank to the whole step of several."""

from collections import Counter
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any

from ...executors.registry import executor_of
from ...parallel.pipeline_parallel import Pass, pass_orders, receive_leads
from ...parallel.stages import block_ranges
from ...parallel.strategies import Mesh, layout_of, strategy_of
from ...results.case import Case
from ...results.records import RankResult
from ...results.stats import grouped
from ...results.timeline import Message, StepPiece, StepTimeline
from ...settings.training import model_spec_of
from ...workloads.models.specs import TransformerSpec
from ..model.breakdown import counted

_PASSES = ("forward", "input_backward", "backward")
_PER_MICRO_BATCH = ("samples_per_step", "tokens_per_step", "positions_per_step", "flops_per_step")


def lengthened(
    result: RankResult, short: Case, case: Case, stands_for: Sequence[int]
) -> RankResult:
    """`stands_for` are pipeline ranks, first the one that ran."""
    raw, own = _at_the_timed_pace(result, case), stands_for[0]
    pieces, handed = _without_hand_overs(raw, short.grad_accum)
    starts = [at for at, piece in enumerate(pieces) if piece.part in _PASSES]
    ran = _orders(short, [pieces[at].part for at in starts])[own]
    for at, (_, chunk) in zip(starts, ran, strict=True):
        pieces[at] = pieces[at].replace(chunk=chunk)
    # Each pass, with what follows it up to the next.
    spans = [range(*ends) for ends in zip(starts, [*starts[1:], len(pieces)], strict=True)]
    alike = dict(zip(_kinds(ran), spans, strict=True))
    alike = {(*kind[:3], None): span for kind, span in alike.items()} | alike
    whole = _orders(case, [part for part, _ in ran])

    def order(passes: Sequence[Pass]) -> list[int]:
        found = (alike.get(kind) or alike[*kind[:3], None] for kind in _kinds(passes))
        return [
            *range(starts[0]),
            *(at for span in (spans if passes == ran else found) for at in span),
        ]

    orders = {str(rank): order(whole[rank]) for rank in stands_for}
    leads = receive_leads(*schedule) if (schedule := _schedule(case)) else []
    used = {at: n for n, at in enumerate(sorted(set[int]().union(*orders.values())))}
    timeline = raw.replace(
        pieces=tuple(pieces[at] for at in used),
        orders={rank: tuple(map(used.__getitem__, ats)) for rank, ats in orders.items()},
        leads={str(rank): tuple(leads[rank]) for rank in stands_for if leads},
        stand_in_ms=raw.stand_in_ms * case.grad_accum / short.grad_accum,
    )
    result = result.replace(timeline=timeline)
    if short.grad_accum == case.grad_accum:
        return result
    steps = [pieces[at] for at in orders[str(own)]]
    return _scaled(result, pieces, steps, handed, short.grad_accum, case)


def alike_ranks(case: Case, blocks: Sequence[int]) -> list[list[int]]:
    """The pipeline ranks after the first, in groups of which the first can stand for the others.

    That one has the most micro-batches in flight. Another package's blocks may differ in kind.
    """
    ranks, every = layout_of(case).pipeline, case.checkpoint_every or 1
    built_in = isinstance(model_spec_of(case), TransformerSpec)

    def work(rank: int) -> object:
        own = block_ranges(blocks)[rank::ranks]
        sizes = tuple((len(each), each.stop // every - each.start // every) for each in own)
        return sizes if built_in and rank < ranks - 1 else rank

    return list(grouped(range(1, ranks), work).values())


def _at_the_timed_pace(result: RankResult, case: Case) -> StepTimeline:
    """The step that was followed is only one, and slowed by that. Its proportions are kept."""
    assert result.timeline is not None
    own = result.timeline
    # A CUDA graph's replay has none of the stand-ins' host time.
    stand_in_ms = 0.0 if executor_of(case).captures_step else own.stand_in_ms
    factor = fmean(result.step_ms) / (sum(piece.ms for piece in own.pieces) + stand_in_ms)
    pieces = tuple(
        piece.replace(moments=tuple(m._replace(ms=round(m.ms * factor, 4)) for m in piece.moments))
        for piece in own.pieces
    )
    return own.replace(pieces=pieces, stand_in_ms=stand_in_ms * factor)


def _schedule(case: Case) -> tuple[str, int, int, int] | None:
    strategy, ranks = strategy_of(case), layout_of(case).pipeline
    if isinstance(strategy, Mesh) and ranks > 1:
        return strategy.schedule, ranks, strategy.stages_per_rank, case.grad_accum
    return None


def _orders(case: Case, seen: Sequence[Any]) -> list[list[Pass]]:
    if schedule := _schedule(case):
        return pass_orders(*schedule)
    return [[(part, 0) for part in dict.fromkeys(seen)] * case.grad_accum]


def _kinds(passes: Sequence[Pass]) -> Iterator[tuple[str, int, str, str | None]]:
    """What FSDP and DDP do in a pass depends on the stage's pass before it, and on being last."""
    left, before = Counter(passes), dict[int, str]()
    for (part, chunk), first in zip(passes, _firsts(passes), strict=True):
        left[part, chunk] -= 1
        last = part == "backward" and not left[part, chunk]
        yield part, chunk, "last" if last else "first" if first else "", before.get(chunk, "")
        before[chunk] = part


def _firsts(passes: Sequence[Pass]) -> list[bool]:
    places = {own: at for at, own in reversed(list(enumerate(passes)))}
    return [places[own] == at for at, own in enumerate(passes)]


def _without_hand_overs(
    raw: StepTimeline, micro_batches: int
) -> tuple[list[StepPiece], Counter[Message]]:
    """The replay has the stages wait for each other. These sends and receives are only counted."""
    handed, pieces = Counter[Message](), []
    sent = Counter(moment.message for piece in raw.pieces for moment in piece.moments)
    for piece in raw.pieces:
        moments = []
        for moment in piece.moments:
            own = None if moment.message is None else raw.messages[moment.message]
            # One more, at the end, is the gradient of a tied weight that is just as large.
            due = own and handed[own] < sent[moment.message] // micro_batches * micro_batches
            if own and due and own.kind in ("send", "recv") and own.bytes == raw.handed_bytes:
                handed[own] += 1
                moment = moment._replace(message=None, after=())
            moments.append(moment)
        pieces.append(piece.replace(moments=tuple(moments)))
    return pieces, handed


def _scaled(
    result: RankResult,
    ran: Sequence[StepPiece],
    whole: Sequence[StepPiece],
    handed: Counter[Message],
    micro_batches: int,
    case: Case,
) -> RankResult:
    assert result.timeline is not None and case.emulation is not None
    factor, messages = case.grad_accum / micro_batches, result.timeline.messages

    def longer(ms: float | None, *parts: str) -> float | None:
        spent = [sum(p.ms for p in own if not parts or p.part in parts) for own in (whole, ran)]
        return ms and ms * spent[0] / spent[1]

    counts = Counter({(own, False): round(count * factor) for own, count in handed.items()})
    for piece in whole:
        sent = (messages[own.message] for own in piece.moments if own.message is not None)
        counts.update((own, piece.part not in _PASSES) for own in sent)
    steps = [longer(ms) or 0.0 for ms in result.step_ms]
    # torch's stage keeps a buffer for each micro-batch that it receives.
    buffers = round((factor - 1) * sum(m.bytes * n for m, n in handed.items() if m.kind == "recv"))
    if case.strategy_args.get("schedule") == "zero_bubble":
        # Its split backward leaves each input's gradient on the buffer, until the next step.
        fed = len(result.stage_blocks or ()) - (result.rank == 0)
        buffers += (case.grad_accum - micro_batches) * fed * result.timeline.handed_bytes
    peaks = ("peak_allocated_bytes", "peak_reserved_bytes", "peak_resident_bytes")
    held = peaks[2:] if case.device == "cpu" else peaks[:2]
    return result.replace(
        micro_batches_run=micro_batches,
        step_ms=steps,
        host_ms=[longer(ms) for ms in result.host_ms],
        compute_ms=fmean(steps),
        forward_ms=longer(result.forward_ms, "forward"),
        backward_ms=longer(result.backward_ms, "input_backward", "backward"),
        collectives=counted(counts, case.emulation["ranks_per_node"]),
        **{
            key: (value := getattr(result, key)) and round(value * factor)
            for key in _PER_MICRO_BATCH
        },
        **{key: getattr(result, key) + buffers for key in held},
    )
