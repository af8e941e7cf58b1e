"""Measures the groups that a worker is given, one after the other."""

import gc
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from ..errors import suggest
from ..records.group import Group, Measured
from ..runtime import internals
from ..runtime.numerics import set_tf32
from ..workloads.ops.base import Operator, OpRequest
from ..workloads.ops.file import describe_inputs
from ..workloads.ops.packages import under_thunder
from ..workloads.ops.specs import FAMILIES
from .calls import CallFailed
from .contest import Contest
from .footprint import refuse_too_large
from .rig import DeviceLost, Rig

# Caches below this size are kept, as giving them back costs more than a small case does.
CACHED_BYTES = 2**30


def measure_group(
    rig: Rig, group: Group, announce: Callable[[Sequence[str], str], None] = lambda *_: None
) -> list[Measured]:
    """`announce` is told the variants that will run, and the reference, before any of them does."""
    case, names = group.case, list(group.variants or ())
    spec = FAMILIES[case.workload_args["family"]](**case.workload_args)
    request = OpRequest(rig.device, getattr(torch, case.dtype, None), case.shape, case.seed)
    _start_afresh(rig)
    try:
        refuse_too_large(spec, request)
        operator = _with_thunder(spec.build(request))
        set_tf32(case)
        if case.dtype == "auto":
            case = replace(case, dtype=describe_inputs(operator.inputs)[1])
        names, unknown = _choose(operator, group)
        announce(names, next(iter(operator.variants)))
        missing = [Measured(name, "error", reason, rig.blank) for name, reason in unknown.items()]
        return [*(Contest(rig, operator, case).run(names) if names else ()), *missing]
    except DeviceLost:
        raise
    except (Exception, SystemExit) as raised:
        reference = raised.call.name if isinstance(raised, CallFailed) else None
        status, reason = rig.explain((reference and raised.__cause__) or raised)
    exotic = spec.family != "file" and "float" not in case.dtype
    if status == "oom":
        status, reason = "skipped", f"The shape is too large: {reason}"
    elif status == "error" and exotic:
        status, reason = "skipped", f"It does not take {case.dtype}: {reason}"
    affected: Sequence[str | None] = names if names or group.variants is not None else [None]
    return [
        Measured(name, status, reason, rig.blank)
        if status == "skipped" or reference in (None, name) or reference not in names
        else Measured(name, "skipped", f"The reference, {reference}, failed.", rig.blank)
        for name in affected
    ]


def _with_thunder(operator: Operator) -> Operator:
    reference = next(iter(operator.variants.values()))
    if "thunder" in operator.variants:
        return operator
    thunder = {"thunder": lambda: under_thunder(reference())}
    return replace(operator, on_request={**operator.on_request, **thunder})


def _choose(operator: Operator, group: Group) -> tuple[list[str], dict[str, str]]:
    """The variants to run in the operator's own spelling, and why any that was named is not."""
    known = {name.lower(): name for name in (*operator.on_request, *operator.variants)}
    wanted = [name.lower() for name in group.variants or operator.variants]
    left_out = [name.lower() for name in group.skip_variants]
    unknown = {
        name: f"The operator has no variant called {name}. {suggest(name, known.values())}"
        for name in (*wanted, *left_out)
        if name not in known
    }
    return [known[name] for name in wanted if name in known and name not in left_out], unknown


def _start_afresh(rig: Rig) -> None:
    """Nothing leaks between groups: compiled code, the recompile limit, garbage, cached memory."""
    counts = internals.compiler_counts()
    if rig.compiler is not None and (counts.graphs or counts.graph_breaks):
        rig.compiler.reset()
    gc.collect(1)
    if rig.device.type == "cuda" and torch.cuda.memory_reserved(rig.device) > CACHED_BYTES:
        gc.collect()
        torch.cuda.empty_cache()
