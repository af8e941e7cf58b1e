"""A worker's part in an operator benchmark: it measures each group, and reports as it goes."""

import gc
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from ... import torch_internals
from ...errors import suggest
from ...launch.protocol import Channel, MeasuredVariant, VariantsChosen, VariantsMeasured
from ...measure.heartbeat import Stage
from ...parallel.precision import set_tf32
from ...results.plan import CaseGroup
from ...workloads.ops.base import Operator, OpRequest
from ...workloads.ops.file import describe_inputs
from ...workloads.ops.packages import under_thunder
from ...workloads.ops.specs import FAMILIES
from ...workloads.userfiles import load_function
from .calls import CallFailed
from .context import DeviceLost, OperatorContext
from .memory import cap_host_memory, refuse_too_large
from .runner import VariantRunner


def serve(channel: Channel) -> None:
    spec = channel.job.spec
    device = channel.take_device()
    torch.zeros(1, device=device)
    context = OperatorContext(device, channel.heartbeat, channel.job.files)
    channel.heartbeat.enter(Stage.CONSTRUCTION)
    if spec.file:
        load_function(spec.file)
    if device.type == "cpu":
        cap_host_memory()
    gc.collect()
    gc.freeze()
    for groups in channel.assignments():
        for number, group in enumerate(groups, start=1):
            channel.heartbeat.enter(Stage.OPERATOR, number)
            channel.send(VariantsMeasured(measure_group(context, group, channel.send)))


# Caches below this size are kept, as giving them back costs more than a small case does.
CACHED_BYTES = 2**30


def measure_group(
    context: OperatorContext,
    group: CaseGroup,
    announce: Callable[[VariantsChosen], None] = lambda _: None,
) -> list[MeasuredVariant]:
    """`announce` is told the variants that will run, and the reference, before any of them does."""
    case, names = group.case, list(group.variants or ())
    spec = FAMILIES[case.workload_args["family"]](**case.workload_args)
    request = OpRequest(context.device, getattr(torch, case.dtype, None), case.shape, case.seed)
    _start_afresh(context)
    try:
        refuse_too_large(spec, request)
        operator = _with_thunder(spec.build(request))
        set_tf32(case)
        if case.dtype == "auto":
            case = case.replace(dtype=describe_inputs(operator.inputs)[1])
        names, unknown = _choose(operator, group)
        announce(VariantsChosen(names, next(iter(operator.variants))))
        missing = [MeasuredVariant(n, "error", why, context.blank) for n, why in unknown.items()]
        return [*(VariantRunner(context, operator, case).run(names) if names else ()), *missing]
    except DeviceLost:
        raise
    except (Exception, SystemExit) as raised:
        reference = raised.call.name if isinstance(raised, CallFailed) else None
        status, reason = context.explain((reference and raised.__cause__) or raised)
    exotic = spec.family != "file" and "float" not in case.dtype
    if status == "oom":
        status, reason = "skipped", f"The shape is too large: {reason}"
    elif status == "error" and exotic:
        status, reason = "skipped", f"It does not take {case.dtype}: {reason}"
    affected: Sequence[str | None] = names if names or group.variants is not None else [None]
    return [
        MeasuredVariant(name, status, reason, context.blank)
        if status == "skipped" or reference in (None, name) or reference not in names
        else MeasuredVariant(name, "skipped", f"The reference, {reference}, failed.", context.blank)
        for name in affected
    ]


def _with_thunder(operator: Operator) -> Operator:
    reference = next(iter(operator.variants.values()))
    if "thunder" in operator.variants:
        return operator
    thunder = {"thunder": lambda: under_thunder(reference())}
    return replace(operator, on_request={**operator.on_request, **thunder})


def _choose(operator: Operator, group: CaseGroup) -> tuple[list[str], dict[str, str]]:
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


def _start_afresh(context: OperatorContext) -> None:
    """Nothing leaks between groups: compiled code, the recompile limit, garbage, cached memory."""
    counts = torch_internals.compiler_counts()
    if context.compiler is not None and (counts.graphs or counts.graph_breaks):
        context.compiler.reset()
    gc.collect(1)
    if context.device.type == "cuda" and torch.cuda.memory_reserved(context.device) > CACHED_BYTES:
        gc.collect()
        torch.cuda.empty_cache()
