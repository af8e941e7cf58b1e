"""Makes the executor that a case names. An optional package is imported only for its own."""

from ...plan.execschema import (
    Compile,
    ExecutorSpec,
    FileExecutor,
    FlagGems,
    Liger,
    ThunderFx,
    Triton,
)
from ...plan.groups import GROUPS
from ...records.case import Case
from . import flaggems, liger, thunder
from .base import Executor
from .compiled import compiled
from .file import from_file
from .tuned import with_tuned_matmuls


def make_executor(case: Case) -> Executor:
    options = GROUPS["executor"].kinds[case.executor](name=case.executor, **case.executor_args)
    executor = _of_its_kind(options, case)
    return with_tuned_matmuls(executor) if options.tune_matmuls else executor


def _of_its_kind(options: ExecutorSpec, case: Case) -> Executor:
    if isinstance(options, Compile):
        return compiled(options)
    if isinstance(options, Triton):
        from . import triton

        return triton.patched(options, case)
    if isinstance(options, Liger):
        return liger.patched(options)
    if isinstance(options, FlagGems):
        return flaggems.registered(options)
    if isinstance(options, ThunderFx):
        return thunder.traced(options, case)
    if isinstance(options, FileExecutor):
        return from_file(options.path)
    return Executor()
