"""`bench`: callables in this process, through the same checks and timers as any operator."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any, cast

import pandas as pd
import torch

from .analysis.frame import to_frame
from .analysis.operators import Context, results_of
from .errors import RequestError, suggest
from .launch import environment
from .measure.probe import probe_machine
from .operators.calls import CallFailed
from .operators.contest import Contest
from .operators.rig import Rig
from .operators.truth import tf32_allowed
from .plan.opplan import resolve_timer
from .plan.opschema import OpConfig, Timer
from .plan.settings import settings_of
from .records import folder, journal
from .records.case import Case
from .records.files import to_plain
from .records.group import Group
from .records.result import Result, now
from .workloads.base import WorkloadError
from .workloads.ops.base import Unsupported, Variant
from .workloads.ops.file import describe_inputs, from_callables
from .workloads.usercalls import as_batch, tensors_in
from .workloads.userfiles import user_path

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
        journal.append(folder.claim_for_callables(target) / journal.FILE_NAME, to_plain(results))
    return to_frame(to_plain(results)).assign(folder=target)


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
    given = {key: value for key, value in settings.items() if value is not None}
    values = _checked(OpConfig, given, "", ("phase", "warmup", "steps"))
    options = {"name": timer} if isinstance(timer, str) else timer
    timing = Timer(**_checked(Timer, options, "timer.", tuple(settings_of(Timer))))
    shape, dtype = describe_inputs(operator.inputs)
    shapes = ["x".join(map(str, tensor.shape)) for tensor in tensors_in(operator.inputs)]
    tf32 = place.type == "cuda" and tf32_allowed()
    case = Case(
        workload=name,
        # `shape` is that of the first alone.
        workload_args={"family": "callable", "inputs": ",".join(shapes) if shapes[1:] else None},
        strategy="single",
        executor="eager",
        phase=values.get("phase", "forward"),
        device=place.type,
        world_size=1,
        precision="tf32" if tf32 else "fp32",
        dtype=dtype,
        shape=shape,
        warmup=values.get("warmup"),
        steps=values.get("steps"),
        seed=0,
        timer=asdict(resolve_timer(timing, place.type, values.get("steps"))),
    )
    started_at, gpus = now(), [place.index] if place.type == "cuda" else []
    with (
        torch.random.fork_rng(gpus),
        torch.cuda.device(gpus[0] if gpus else -1),
        torch.inference_mode(False),
    ):
        rig = Rig(place)
        try:
            measured = Contest(rig, operator, case).run(list(operator.variants))
        except CallFailed as failure:
            raise cast(Exception, failure.__cause__) from None
        except Unsupported as error:
            raise RequestError(f"The reference cannot run: {error}.") from None
    where = environment.describe(
        case, probe_machine(), [rig.blank], environment.describe_code(case), None
    )
    return results_of(Group(case, None), measured, Context(started_at, where))


def _checked(
    schema: type[Any], values: Mapping[str, Any], prefix: str, keys: Sequence[str]
) -> dict[str, Any]:
    for key in values.keys() - set(keys):
        raise RequestError(f"Unknown setting {prefix}{key}. {suggest(key, keys)}")
    return {
        key: settings_of(schema)[key].convert(value, prefix + key) for key, value in values.items()
    }


def _device(tensors: Sequence[torch.Tensor], asked: str | torch.device | None) -> torch.device:
    """A closure may work on the GPU with no tensor in sight, and must not be timed by the host."""
    on_gpu = [tensor.device for tensor in tensors if tensor.is_cuda]
    if asked is None:
        asked = (
            on_gpu[0]
            if on_gpu
            else "cuda"
            if not tensors and torch.cuda.is_initialized()
            else "cpu"
        )
    place = torch.device(asked)
    if place.type not in ("cuda", "cpu") or (on_gpu and place.type == "cpu"):
        raise RequestError(
            f"device={place} does not fit the arguments, or is neither cuda nor cpu."
        )
    if place.type == "cuda" and not torch.cuda.is_available():
        raise RequestError("device=cuda needs a GPU, and torch finds none.")
    if place.type == "cuda" and place.index is None:
        return on_gpu[0] if on_gpu else torch.device("cuda", torch.cuda.current_device())
    return place
