"""Expands an operator benchmark into groups of cases."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ...errors import Infeasible, RequestError, refuse, suggest
from ...executors.triton import NO_TRITON_DEVICE, triton_has_a_device
from ...launch.placement import refuse_without_accelerators
from ...results.case import Case
from ...results.machine import Machine
from ...results.plan import CaseGroup, Point
from ...results.stats import grouped
from ...settings.case_options import spec_from, stored_options
from ...settings.common import MAX_CASES
from ...settings.parser import given, refuse_empty
from ...settings.user_code import op_parameters
from ...workloads.base import BACKWARD_PHASES
from ...workloads.ops.packages import PACKAGES, how_to_install, package_of
from ...workloads.ops.specs import FileOpSpec
from ..base import Planned, plain_case
from .config import OperatorConfig, Timer
from .shapes import choose_shapes

GPU_TIMERS = ("kernel", "events", "graph")
GPU_BACKENDS = ("efficient", "cudnn")
# Names that are no typo, although no operator has such a variant.
RESERVED_VARIANTS = ("apex",)


def plan_operator(
    config: OperatorConfig, machine: Machine | None = None
) -> Planned[OperatorConfig]:
    """Without a machine it refuses all that it can, and `auto` stays."""
    refuse_empty(config, "shapes", "dtypes", "variants", "metrics", "ndim")
    if unknown := sorted(set(map(package_of, config.op.extras)) - PACKAGES.keys()):
        hint = suggest(unknown[0], PACKAGES)
        raise RequestError(f"op.extras has the unknown package {unknown[0]}. {hint}")
    if machine is not None:
        if config.device == "cuda" and not machine.gpus:
            raise Infeasible(f"device=cuda needs a GPU, and {machine.why_no_gpu}. Use device=cpu.")
        if config.device == "accelerator":
            refuse_without_accelerators(machine, 1)
        elif config.device == "auto":
            config = replace(config, device="cuda" if machine.gpus else "cpu")
    config = replace(config, timer=resolve_timer(config.timer, config.device, given(config.steps)))
    refuse(_conflicts(config))

    shapes, notes = choose_shapes(config)
    variants, skipped = _variants(config, machine, notes)
    dtypes = config.dtypes or (_default_dtype(config, machine),)
    pairs = dict.fromkeys((own or dtype, shape) for dtype in dtypes for shape, own in shapes)
    sizes = itertools.chain(*grouped(pairs, lambda pair: pair[0]).values())
    count = len(pairs) * max(1, len(variants or ()) + len(skipped))
    if count > MAX_CASES:
        raise RequestError(f"That is {count:,} cases, and a plan may have {MAX_CASES:,}.")
    template = blank_case(config)
    left_out = config.skip_variants if isinstance(config.op, FileOpSpec) else ()
    groups = tuple(
        CaseGroup(template.replace(shape=shape, dtype=dtype), variants, left_out, skipped)
        for dtype, shape in sizes
    )
    return config, Point(groups=groups, notes=tuple(notes), peak_gb_per_s=config.peak_gb_per_s)


def blank_case(config: OperatorConfig) -> Case:
    """What the cases of `config` have in common."""
    return operator_case(
        config,
        config.timer,
        workload=config.op.name or config.op.family,
        workload_args=stored_options("op", config.op, but=("name", "extras")),
        phase=config.phase,
        precision="tf32" if config.precision.name == "tf32" else "fp32",
        warmup=given(config.warmup),
        steps=given(config.steps),
        profiled=config.profile or None,
    )


def operator_case(config: OperatorConfig | None, timer: Timer, **fields: Any) -> Case:
    return plain_case("operator", config, timer=stored_options("timer", timer, but=()), **fields)


def timer_of(case: Case) -> Timer:
    return spec_from(Timer, case.timer or {})


def resolve_timer(timer: Timer, device: str, steps: int | None) -> Timer:
    """Settles `auto`, unless the device is still `auto` itself."""
    if steps is not None and (timer.time_s or timer.target_error):
        raise RequestError("steps contradicts timer.time_s and timer.target_error. Drop one.")
    if device == "cpu" and timer.name in GPU_TIMERS:
        raise Infeasible(f"timer={timer.name} needs a GPU, not device=cpu. Use timer=wall.")
    if device == "accelerator" and (timer.name in GPU_TIMERS or timer.cache == "cold"):
        raise Infeasible("device=accelerator has only timer=wall and timer=host, with a hot cache.")
    if timer.name == "auto" and device != "auto":
        timer = replace(timer, name="kernel" if device == "cuda" else "wall")
    if timer.kernels is not None and timer.name not in ("auto", "kernel"):
        raise RequestError(f"timer.kernels needs timer=kernel on a GPU, not timer={timer.name}.")
    if timer.cache == "auto" and device != "auto":
        timer = replace(timer, cache="cold" if device == "cuda" and timer.name != "host" else "hot")
    return timer


def _conflicts(config: OperatorConfig) -> Iterator[str]:
    if config.precision.name not in ("auto", "fp32", "tf32"):
        yield f"precision={config.precision.name} is for models. An operator takes dtypes=[...]."
    if config.precision.name == "tf32" and config.device in ("cpu", "accelerator"):
        yield f"precision=tf32 needs a CUDA GPU, not device={config.device}."
    if config.phase in BACKWARD_PHASES and not config.op.differentiable:
        yield f"{config.op.name} has no backward with these arguments. Use phase=forward."


def _default_dtype(config: OperatorConfig, machine: Machine | None) -> str:
    if isinstance(config.op, FileOpSpec) and not op_parameters(config.op).keys() & {"dtype", "*"}:
        # The inputs stay as the user made them, and the worker says what they are.
        return "auto"
    if getattr(config.op, "function", "").startswith("bitwise"):
        return "int32"
    if config.device != "cuda":
        return {"cpu": "float32", "accelerator": "bfloat16"}.get(config.device, "auto")
    old = machine is not None and machine.gpus[0].capability < (8, 0)
    return "float32" if config.precision.name == "tf32" else "float16" if old else "bfloat16"


def _variants(
    config: OperatorConfig, machine: Machine | None, notes: list[str]
) -> tuple[tuple[str, ...] | None, dict[str, str]]:
    """The variants to run, and those that were asked for and cannot run, with the reason."""
    if isinstance(config.op, FileOpSpec):
        return config.variants and tuple(dict.fromkeys(config.variants)), {}
    offered = config.op.variants
    asked = [name.lower() for name in config.variants or offered]
    left_out = [name.lower() for name in config.skip_variants]
    for name in (*asked, *left_out):
        if name not in (*offered, *PACKAGES, "thunder", *RESERVED_VARIANTS):
            raise RequestError(f"{config.op.name} has no variant {name}. {suggest(name, offered)}")
    wanted = [name for name in dict.fromkeys(asked) if name not in left_out]
    if not wanted:
        raise RequestError("skip_variants leaves no variant to run.")
    # The reference first, as the table shows it.
    wanted.sort(key=lambda name: name != offered[0])
    obstacles = {}
    for name in wanted:
        if why := _obstacle(name, config, machine):
            obstacles[name] = why
        elif machine and (why := _uninstalled(name, config, machine)):
            obstacles[name] = why
            if config.variants is None:
                notes.append(f"{name} is left out. {why}")
    runnable = tuple(name for name in wanted if name not in obstacles)
    return runnable, {} if config.variants is None else obstacles


def _obstacle(name: str, config: OperatorConfig, machine: Machine | None) -> str | None:
    """Why this variant cannot run with this config, whatever is installed."""
    offered = config.op.variants
    if name not in offered and not (name == "thunder" and "compile" in offered):
        return f"There is no {name} variant of {config.op.name}."
    source = package_of(name)
    if source == "triton" and not triton_has_a_device(config.device, config.env, machine):
        return f"It {NO_TRITON_DEVICE}"
    needs_cuda = name in GPU_BACKENDS or (source in PACKAGES and PACKAGES[source].needs_gpu)
    if needs_cuda and source != "triton" and config.device in ("cpu", "accelerator"):
        return "It needs a GPU." if config.device == "cpu" else "It needs device=cuda."
    return None


def _uninstalled(name: str, config: OperatorConfig, machine: Machine) -> str | None:
    source = package_of(name)
    if source in (*PACKAGES, "thunder") and not machine.versions.get(source):
        return f"Install it: {how_to_install(source)}"
    if name in ("compile", "flex") and config.device == "cpu" and machine.cpp_compiler is None:
        return "It needs a C++ compiler. Install g++, or set CXX."
    if name in ("compile", "flex") and config.device == "cuda" and not machine.versions["triton"]:
        return "It needs Triton. Install it: pip install triton"
    return None
