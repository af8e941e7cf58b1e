"""The verdict on each graph, from the records of its script as an operator."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ..benchmarks.operator.plan import timer_of
from ..results import folder
from ..results.graph_report import Graph, GraphOutcome, GraphPhase, GraphReport, GraphTimes
from ..results.records import Check, Result

# An executor is slower or larger beyond this factor, and beyond what is too little to matter.
WORSE = 1.1
CPU_SLACK_MS, GPU_SLACK_MS, SLACK_BYTES = 0.2, 0.05, 2**16


def phases_of(graph: Graph) -> list[GraphPhase]:
    return ["forward", "forward_backward"] if graph["backward"] else ["forward"]


class ScriptRun(NamedTuple):
    """Of a script as an operator: its function, the phase, and whether the times count."""

    function: str
    phase: GraphPhase
    timed: bool


def runs_of(graph: Graph) -> list[ScriptRun]:
    phases = phases_of(graph)
    timed = [ScriptRun("make", phase, True) for phase in phases]
    untimed = ScriptRun("make_without_dropout", phases[-1], False)
    return [untimed, *timed] if graph["dropout"] else timed


def add(graph: Graph, run: ScriptRun, records: Sequence[Result]) -> None:
    """An executor keeps its first failure."""
    # A graph with dropout is checked by the run without it.
    checked = not (graph["dropout"] and run.timed)
    for record in records:
        case, s, check = record.case, record.summary, record.check or Check()
        own = _outcome(graph, case.variant or "eager")
        ignored = ("insensitive",) if checked else ("insensitive", "random")
        texts = (notice.text for notice in record.notices if notice.code not in ignored)
        own["warnings"] = list(dict.fromkeys([*own["warnings"], *texts]))
        if own["status"] != "ok":
            continue
        own["status"], own["reason"] = record.status, record.reason
        if checked:
            own["against"] = check.get("against")
            own["error"], own["limit"] = check.get("error"), check.get("limit")
        if run.timed and s.step_ms_median is not None:
            on_gpu = timer_of(case).name == "kernel"
            own[run.phase] = GraphTimes(
                wall_ms=(s.end_to_end_ms or 0.0) if on_gpu else s.step_ms_median,
                kernel_ms=s.step_ms_median if on_gpu else None,
                interval_ms=[s.step_ms_median_low, s.step_ms_median_high],
                peak_bytes=s.extra_host_bytes if case.device == "cpu" else s.extra_device_bytes,
            )


def fail(graph: Graph, reason: str) -> None:
    """Where not even eager runs."""
    _outcome(graph, "eager").update({"status": "error", "reason": reason})


def _outcome(graph: Graph, executor: str) -> GraphOutcome:
    blank = GraphOutcome(
        status="ok", reason=None, against=None, error=None, limit=None, forward=None,
        forward_backward=None, warnings=[], flags=[],
    )  # fmt: skip
    return graph["outcomes"].setdefault(executor, blank)


def conclude(
    report: GraphReport, in_the_step: str, step_ms: float | None, with_backward: bool
) -> None:
    """Fills in flags, winners and shares, and puts the largest share first.

    A share is of `step_ms`, or else of all graphs, and goes by the executor `in_the_step`.
    """
    graphs = report["graphs"]
    for graph in graphs:
        outcomes, phase = graph["outcomes"], phases_of(graph)[-1]
        _blame_the_inputs(outcomes)
        timed = {n: t for n, own in outcomes.items() if own["status"] == "ok" and (t := own[phase])}
        for name, own in outcomes.items():
            own["flags"] = list(_flags(own, timed.get(name), timed.get("eager")))
        # One whose values could not be compared is not known to be correct.
        correct = [n for n in timed if n == "eager" or outcomes[n]["against"] != "nothing"]
        graph["fastest"] = min(correct, key=lambda name: timed[name]["wall_ms"], default=None)
        if in_the_step in timed:
            graph["step_ms"] = _time_in_a_step(graph, outcomes[in_the_step], with_backward)
    whole_ms = step_ms or sum(graph["step_ms"] or 0 for graph in graphs if graph["role"] is None)
    for graph in graphs:
        if graph["step_ms"] is not None and whole_ms:
            graph["share"] = graph["step_ms"] / whole_ms
    shares = {graph["name"]: graph["share"] or 0 for graph in graphs}

    def order(graph: Graph) -> tuple[Any, ...]:
        whole, _, part = graph["name"].partition(".")
        return -shares[whole], int(whole), bool(part), -shares[graph["name"]]

    graphs.sort(key=order)
    report["share_of"], report["share_under"] = "the step" if step_ms else "all graphs", in_the_step


def _blame_the_inputs(outcomes: Mapping[str, GraphOutcome]) -> None:
    """Where eager itself does not pass, no executor is to blame."""
    eager, hint = outcomes.get("eager"), " If the made-up inputs are why, save the real ones."
    if eager and eager["status"] == "incorrect":
        for own in outcomes.values():
            own["status"], own["reason"] = "skipped", None
        eager["reason"] = "Its results differ from call to call, so nothing can be checked." + hint
    elif eager and eager["status"] == "error":
        eager["reason"] = f"{str(eager['reason']).rstrip('.')}.{hint}"


def _flags(
    outcome: GraphOutcome, own: GraphTimes | None, eager: GraphTimes | None
) -> Iterator[str]:
    if outcome["status"] not in ("ok", "skipped"):
        yield "wrong" if outcome["status"] == "incorrect" else "failed"
    if not own or not eager:
        return
    low, high = own["interval_ms"][0], eager["interval_ms"][1]
    on_gpu = own["kernel_ms"] is not None
    slack_ms = 0 if on_gpu else CPU_SLACK_MS
    by_timer = low is not None and high is not None and low > WORSE * high + slack_ms
    if by_timer or (on_gpu and own["wall_ms"] > WORSE * eager["wall_ms"] + GPU_SLACK_MS):
        yield "slower"
    if (own["peak_bytes"] or 0) > WORSE * (eager["peak_bytes"] or 0) + SLACK_BYTES:
        yield "larger"


def _time_in_a_step(graph: Graph, outcome: GraphOutcome, with_backward: bool) -> float:
    """On a GPU by kernel time, since the host runs ahead. A repeated call has no backward."""
    forward, whole = (
        own["wall_ms"] if own["kernel_ms"] is None else own["kernel_ms"]
        for own in (outcome["forward"], outcome[phases_of(graph)[-1 if with_backward else 0]])
        if own is not None
    )
    return (graph["step_calls"] - graph["step_repeats"]) * whole + graph["step_repeats"] * forward


def is_flagged(graph: Graph) -> bool:
    return any(outcome["flags"] for outcome in graph["outcomes"].values())


def tidy(report: GraphReport, root: Path, keep: str) -> None:
    """Removes the files that are not wanted. `keep` is all, flagged or none."""
    for graph in (graph for graph in report["graphs"] if graph["file"] and keep != "all"):
        if keep == "none" or not is_flagged(graph):
            script, graph["file"] = root / str(graph["file"]), None
            for path in (script, script.with_suffix(".pt")):
                path.unlink(missing_ok=True)
    with suppress(OSError):
        for path in (root / folder.GRAPHS).glob("__pycache__/*.pyc"):
            path.unlink()
        (root / folder.GRAPHS / "__pycache__").rmdir()


def rows(report: GraphReport) -> list[dict[str, Any]]:
    """One for each graph, executor and phase."""
    blank = dict.fromkeys(("wall_ms", "kernel_ms", "peak_bytes"))
    return [
        {"graph": graph["name"], "executor": name, "phase": phase}
        | {key: outcome.get(key) for key in ("status", "reason", "flags", "error", "limit")}
        | {key: (outcome[phase] or blank).get(key) for key in blank}
        | {key: graph.get(key) for key in ("share", "calls", "file")}
        for graph in report["graphs"]
        for name, outcome in graph["outcomes"].items()
        for phase in phases_of(graph)
    ]
