"""Makes the executor that a case names. An optional package is imported only for its own."""

from torch import nn

from ...plan.execschema import Compile, FileExecutor, FlagGems, Liger, ThunderFx
from ...plan.groups import GROUPS
from ...records.case import Case
from ...workloads.base import WorkloadError
from ...workloads.userfiles import load_function
from . import flaggems, liger, thunder
from .base import Executor
from .compiled import compiled


def make_executor(case: Case) -> Executor:
    options = GROUPS["executor"].kinds[case.executor](name=case.executor, **case.executor_args)
    if isinstance(options, Compile):
        return compiled(options)
    if isinstance(options, Liger):
        return liger.patched(options)
    if isinstance(options, FlagGems):
        return flaggems.registered(options)
    if isinstance(options, ThunderFx):
        return thunder.traced(options, case)
    if isinstance(options, FileExecutor):
        return _from_file(options.path)
    return Executor()


def _from_file(path: str) -> Executor:
    function = load_function(path)

    def apply(module: nn.Module) -> nn.Module:
        made = function(module)
        if made is not None and not isinstance(made, nn.Module):
            raise WorkloadError(
                f"{path} must return a module or None, but it returned a {type(made).__name__}"
            )
        return module if made is None else made

    return Executor(model=apply)
