"""`bench`: callables in this process, through the same checks and timers as any operator."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

import pandas as pd
import torch

from ...errors import RequestError
from ...launch import environment
from ...measure.machine import probe_machine
from ...results import folder, journal
from ...results.decode import as_stored
from ...results.frames import to_frame
from ...results.plan import CaseGroup
from ...results.records import Result, now
from ...settings.parser import keyed, parse_settings, settings_of
from ...workloads.base import WorkloadError
from ...workloads.ops.base import Unsupported, Variant
from ...workloads.ops.file import describe_inputs, from_callables
from ...workloads.usercalls import as_batch, tensors_in
from ...workloads.userfiles import user_path
from .calls import CallFailed
from .config import OperatorConfig, Timer
from .context import OperatorContext
from .correctness import tf32_allowed
from .plan import operator_case, resolve_timer
from .runner import VariantRunner
from .summary import RunContext, results_of

Function = Callable[..., Any] | Variant


def bench(
    variants: Function | Mapping[str, Function],
    args: Any = (),
    *,
    name: str = "bench",
    phase: str = "forward",
    timer: str | Mapping[str, Any] = "auto",
    warmup: int | None = None,
    steps: int | None = None,
    flops: int | None = None,
    bytes: int | None = None,
    fixed: Sequence[int] = (),
    device: str | torch.device | None = None,
    out: str | os.PathLike[str] | None = None,
) -> pd.DataFrame:
    """Checks and times `variants` on `args`, and returns a frame with a row for each.

    The first variant is the reference; what it raises is raised here. `args` is a tuple or a dict
    of keywords, and is not changed. `timer` is a timer's name or a dict of `timer.` settings.
    `flops` and `bytes` are the work of one forward call. `fixed` numbers the tensors whose values
    the second check must keep. With `out`, the results are also saved.
    """
    target = None if out is None else str(user_path(out))
    folder.check_free(target)
    results = measure_callables(
        variants, args, name=name, phase=phase, timer=timer, warmup=warmup, steps=steps,
        flops=flops, bytes=bytes, fixed=fixed, device=device,
    )  # fmt: skip
    if target is not None:
        journal.append(folder.claim_for_callables(target) / journal.FILE_NAME, results)
    return to_frame(results).assign(folder=target)


def measure_callables(
    variants: Function | Mapping[str, Function],
    args: Any = (),
    *,
    name: str,
    timer: str | Mapping[str, Any] = "auto",
    flops: int | None = None,
    bytes: int | None = None,
    fixed: Sequence[int] = (),
    compute_dtype: torch.dtype | None = None,
    device: str | torch.device | None = None,
    **settings: Any,
) -> list[Result]:
    """`settings` are `phase`, `warmup` and `steps`."""
    try:
        operator = from_callables(variants, as_batch(args, "bench"), flops, bytes, fixed)
    except WorkloadError as error:
        raise RequestError(f"{error}.") from None
    operator = replace(operator, compute_dtype=compute_dtype)
    place = _device(tensors_in(operator.inputs), device)
    values = {
        key: settings_of(OperatorConfig)[key].convert(value, key)
        for key, value in keyed(settings, ("phase", "warmup", "steps")).items()
        if value is not None
    }
    options = {"name": timer} if isinstance(timer, str) else timer
    timing = parse_settings(Timer, options, "timer.")
    shape, dtype = describe_inputs(operator.inputs)
    shapes = ["x".join(map(str, tensor.shape)) for tensor in tensors_in(operator.inputs)]
    tf32 = place.type == "cuda" and tf32_allowed()
    case = operator_case(
        None,
        resolve_timer(timing, place.type, values.get("steps")),
        workload=name,
        # `shape` is that of the first alone.
        workload_args={"family": "callable", "inputs": ",".join(shapes) if shapes[1:] else None},
        phase=values.get("phase", "forward"),
        device=place.type,
        precision="tf32" if tf32 else "fp32",
        dtype=dtype,
        shape=shape,
        warmup=values.get("warmup"),
        steps=values.get("steps"),
    )
    started_at, gpus = now(), [place.index] if place.type == "cuda" else []
    with (
        torch.random.fork_rng(gpus),
        torch.cuda.device(gpus[0] if gpus else -1),
        torch.inference_mode(False),
    ):
        context = OperatorContext(place)
        try:
            measured = VariantRunner(context, operator, case).run(list(operator.variants))
        except CallFailed as failure:
            raise cast(Exception, failure.__cause__) from None
        except Unsupported as error:
            raise RequestError(f"The reference cannot run: {error}.") from None
    code = environment.describe_code(case)
    where = environment.describe(case, probe_machine(), [context.blank], code, None)
    results = results_of(CaseGroup(case), measured, RunContext(started_at, where))
    return list(map(as_stored, results))


def _device(tensors: Sequence[torch.Tensor], asked: str | torch.device | None) -> torch.device:
    """A closure may work on the GPU with no tensor in sight, and must not be timed by the host."""
    on_gpu = [tensor.device for tensor in tensors if tensor.is_cuda]
    if asked is None and on_gpu:
        asked = on_gpu[0]
    elif asked is None:
        asked = "cuda" if not tensors and torch.cuda.is_initialized() else "cpu"
    place = torch.device(asked)
    if place.type not in ("cuda", "cpu") or (on_gpu and place.type == "cpu"):
        raise RequestError(f"device={place} does not fit the arguments, or is not cuda or cpu.")
    if place.type == "cuda" and not torch.cuda.is_available():
        raise RequestError("device=cuda needs a GPU, and torch finds none.")
    if place.type == "cuda" and place.index is None:
        return on_gpu[0] if on_gpu else torch.device("cuda", torch.cuda.current_device())
    return place
