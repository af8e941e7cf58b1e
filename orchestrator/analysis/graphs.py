"""The verdict on each graph, from the records of its script as an operator."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ..records import folder
from ..records.group import ALIKE, RANDOM

Graph = dict[str, Any]
# An executor is slower or larger beyond this factor, and beyond what is too little to matter.
WORSE = 1.1
CPU_SLACK_MS, GPU_SLACK_MS, SLACK_BYTES = 0.2, 0.05, 2**16


def phases_of(graph: Mapping[str, Any]) -> list[str]:
    return ["forward", *["forward_backward"] * bool(graph["backward"])]


class Run(NamedTuple):
    """Of a script as an operator: its function, the phase, and whether the times count."""

    function: str
    phase: str
    timed: bool


def runs_of(graph: Mapping[str, Any]) -> list[Run]:
    phases = phases_of(graph)
    check = [Run("make_without_dropout", phases[-1], False)] * graph["dropout"]
    return [*check, *(Run("make", phase, True) for phase in phases)]


def add(graph: Graph, run: Run, records: Sequence[Mapping[str, Any]]) -> None:
    """An executor keeps its first failure."""
    for record in records:
        case, summary, check = record["case"], record["summary"], record["check"] or {}
        own = _outcome(graph, case["variant"] or "eager")
        left_out = (*own["warnings"], ALIKE, *[RANDOM] * (graph["dropout"] and run.timed))
        own["warnings"] += [text for text in record["warnings"] if text not in left_out]
        if own["status"] != "ok":
            continue
        own |= {"status": record["status"], "reason": record["reason"]}
        if not (graph["dropout"] and run.timed):
            own |= {key: check.get(key) for key in ("against", "error", "limit")}
        if run.timed and summary["step_ms_median"] is not None:
            on_gpu = case["timer"]["name"] == "kernel"
            own[case["phase"]] = {
                "wall_ms": summary["end_to_end_ms" if on_gpu else "step_ms_median"],
                "kernel_ms": summary["step_ms_median"] if on_gpu else None,
                "interval_ms": [summary["step_ms_median_low"], summary["step_ms_median_high"]],
                "peak_bytes": summary[
                    f"extra_{'host' if case['device'] == 'cpu' else 'device'}_bytes"
                ],
            }


def fail(graph: Graph, reason: str) -> None:
    """Where not even eager runs."""
    _outcome(graph, "eager").update(status="error", reason=reason)


def _outcome(graph: Graph, executor: str) -> dict[str, Any]:
    blank = dict.fromkeys(("reason", "against", "error", "limit", "forward", "forward_backward"))
    outcomes = graph.setdefault("outcomes", {})
    return outcomes.setdefault(executor, {"status": "ok", **blank, "warnings": []})


def concluded(
    report: Mapping[str, Any], in_the_step: str, step_ms: float | None, with_backward: bool
) -> dict[str, Any]:
    """With flags, winners and shares, and the largest share first.

    A share is of `step_ms`, or else of all graphs, and goes by the executor `in_the_step`.
    """
    graphs = [graph | {"outcomes": graph.get("outcomes", {})} for graph in report["graphs"]]
    for graph in graphs:
        outcomes, phase = graph["outcomes"], phases_of(graph)[-1]
        _doubt_the_inputs(outcomes)
        timed = {
            n: own[phase] for n, own in outcomes.items() if own["status"] == "ok" and own[phase]
        }
        for name, own in outcomes.items():
            own["flags"] = list(_flags(own, timed.get(name), timed.get("eager")))
        # One whose values could not be compared is not known to be correct.
        correct = [n for n in timed if n == "eager" or outcomes[n]["against"] != "nothing"]
        graph["fastest"] = min(correct, key=lambda name: timed[name]["wall_ms"], default=None)
        counted = outcomes[in_the_step] if in_the_step in timed else None
        graph["step_ms"] = counted and _time_in_a_step(graph, counted, with_backward)
    whole_ms = step_ms or sum(graph["step_ms"] or 0 for graph in graphs if graph["role"] is None)
    for graph in graphs:
        known = graph["step_ms"] is not None and whole_ms
        graph["share"] = graph["step_ms"] / whole_ms if known else None
    shares = {graph["name"]: graph["share"] or 0 for graph in graphs}

    def order(graph: Graph) -> tuple[Any, ...]:
        whole, _, part = graph["name"].partition(".")
        return -shares[whole], int(whole), bool(part), -shares[graph["name"]]

    about = {"share_of": "the step" if step_ms else "all graphs", "share_under": in_the_step}
    return {**report, **about, "graphs": sorted(graphs, key=order)}


def _doubt_the_inputs(outcomes: Mapping[str, dict[str, Any]]) -> None:
    """Where eager itself does not pass, no executor is to blame."""
    eager, hint = outcomes.get("eager", {}), " If the made-up inputs are why, save the real ones."
    if eager.get("status") == "incorrect":
        for own in outcomes.values():
            own.update(status="skipped", reason=None)
        eager["reason"] = "Its results differ from call to call, so nothing can be checked." + hint
    elif eager.get("status") == "error":
        eager["reason"] = eager["reason"].rstrip(".") + "." + hint


def _flags(outcome: Mapping[str, Any], own: Any, eager: Any) -> Iterator[str]:
    if outcome["status"] not in ("ok", "skipped"):
        yield "wrong" if outcome["status"] == "incorrect" else "failed"
    if not own or not eager:
        return
    low, high = own["interval_ms"][0], eager["interval_ms"][1]
    on_gpu = own["kernel_ms"] is not None
    by_timer = None not in (low, high) and low > WORSE * high + (0 if on_gpu else CPU_SLACK_MS)
    if by_timer or (on_gpu and own["wall_ms"] > WORSE * eager["wall_ms"] + GPU_SLACK_MS):
        yield "slower"
    if (own["peak_bytes"] or 0) > WORSE * (eager["peak_bytes"] or 0) + SLACK_BYTES:
        yield "larger"


def _time_in_a_step(graph: Graph, outcome: Mapping[str, Any], with_backward: bool) -> float:
    """On a GPU by kernel time, since the host runs ahead. A repeated call has no backward."""
    forward, whole = (
        own["wall_ms"] if own["kernel_ms"] is None else own["kernel_ms"]
        for own in (outcome["forward"], outcome[phases_of(graph)[-1 if with_backward else 0]])
    )
    return (graph["step_calls"] - graph["step_repeats"]) * whole + graph["step_repeats"] * forward


def is_flagged(graph: Mapping[str, Any]) -> bool:
    return any(outcome["flags"] for outcome in graph["outcomes"].values())


def tidy(report: Mapping[str, Any], root: Path, keep: str) -> None:
    """Removes the files that are not wanted. `keep` is all, flagged or none."""
    for graph in (graph for graph in report["graphs"] if graph["file"] and keep != "all"):
        if keep == "none" or not is_flagged(graph):
            script, graph["file"] = root / graph["file"], None
            for path in (script, script.with_suffix(".pt")):
                path.unlink(missing_ok=True)
    with suppress(OSError):
        for path in (root / folder.GRAPHS).glob("__pycache__/*.pyc"):
            path.unlink()
        (root / folder.GRAPHS / "__pycache__").rmdir()


def rows(report: Mapping[str, Any]) -> list[dict[str, Any]]:
    """One for each graph, executor and phase."""
    blank = dict.fromkeys(("wall_ms", "kernel_ms", "peak_bytes"))
    return [
        {"graph": graph["name"], "executor": name, "phase": phase}
        | {key: outcome[key] for key in ("status", "reason", "flags", "error", "limit")}
        | {key: (outcome[phase] or blank)[key] for key in blank}
        | {key: graph[key] for key in ("share", "calls", "file")}
        for graph in report["graphs"]
        for name, outcome in graph["outcomes"].items()
        for phase in phases_of(graph)
    ]
