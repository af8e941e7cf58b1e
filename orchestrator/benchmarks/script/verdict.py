"""What limits a script, in words: the finding, its evidence and what to try next."""

from statistics import fmean

from ...display.text import duration, joined
from ...results.records import Result, rank_name

_ADVICE = {
    "input": "Raise the DataLoader's num_workers, or make reading and decoding a sample cheaper.",
    "host": "Take logging, .item() and other Python work out of the loop.",
    "communication": "Accumulate gradients under no_sync(), or run +suite=preflight.",
    "compute": "profile=true lists the kernels. Try torch.compile, or a lower precision.",
}
_FOR_A_RANK = {
    "input": ("waits for input", "Check that rank's disk, its share of the data and its workers."),
    "host": ("is held up by its host", "Look for work that only that rank does, such as logging."),
    "compute": ("computes", "Balance the batches across ranks, or run +suite=preflight."),
}


def verdict(record: Result) -> tuple[str, str, str]:
    s = record.summary
    assert s.step_ms_mean is not None and s.bound_by is not None

    def share(ms: float | None) -> str:
        part = (ms or 0) / (s.step_ms_mean or 1)
        return f"{duration(ms)} of a {duration(s.step_ms_mean)} step ({part:.0%})"

    if s.straggler_rank is not None and s.straggler_cause is not None:
        (does, advice), who = (
            _FOR_A_RANK[s.straggler_cause],
            rank_name(record.ranks, s.straggler_rank),
        )
        evidence = f"It {does} while the others wait, for {share(s.straggler_excess_ms)}."
        return f"Held up by rank {who}: {s.straggler_cause}.", evidence, advice
    advice, name = _ADVICE[s.bound_by], "the host" if s.bound_by == "host" else s.bound_by
    if s.bound_by == "input":
        evidence = f"Waiting for batches takes {share(s.data_wait_ms)}."
    elif s.bound_by == "communication":
        evidence = f"Even the busiest rank waits in collectives for {share(s.communication_ms)}."
    elif s.bound_by == "compute":
        forward_ms = s.other_ms if s.forward_ms is None else s.forward_ms
        parts = sum(filter(None, (forward_ms, s.backward_ms, s.optimizer_ms)))
        evidence = f"Forward, backward and the optimizer take {share(parts)}."
    else:
        busiest = max(
            record.ranks, key=lambda rank: fmean(rank.step_ms) - fmean(rank.wait_ms or [0])
        )
        if busiest.starved_ms is None:
            evidence = f"Code outside the model and the optimizer takes {share(s.other_ms)}."
        else:
            evidence = f"The GPU keeps running out of work during {share(busiest.starved_ms)}."
            advice += " Try a larger batch, torch.compile or CUDA graphs."
        unseen = (
            s.data_wait_ms is None
            and "That includes any wait for batches, as no DataLoader runs on the training thread."
        )
        evidence = joined(evidence, unseen)
    return f"Bound by {name}.", evidence, advice
