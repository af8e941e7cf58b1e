"""The executors by name."""

from pkgutil import resolve_name

from ..results.case import Case
from ..settings.case_options import spec_from
from .base import ExecutorSpec, Hooks

_SPECS = {
    "eager": "eager:Eager",
    "compile": "compile:Compile",
    "cudagraphs": "cuda_graphs:CudaGraphs",
    "triton": "triton:Triton",
    "liger": "liger:Liger",
    "flaggems": "flaggems:FlagGems",
    "thunder": "thunder:Thunder",
    "thunderfx": "thunder:ThunderFx",
    "file": "file:FileExecutor",
}
EXECUTORS = {name: resolve_name(f"{__package__}.{spec}") for name, spec in _SPECS.items()}


def executor_of(case: Case) -> ExecutorSpec:
    return spec_from(EXECUTORS[case.executor], case.executor_args, name=case.executor)


def hooks_of(case: Case) -> Hooks:
    spec = executor_of(case)
    if not spec.tune_matmuls:
        return spec.hooks(case)
    from .tune_matmuls import with_tuned_matmuls

    return with_tuned_matmuls(spec.hooks(case))
