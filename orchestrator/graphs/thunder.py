"""What Thunder makes of a graph: the parts that it splits it into, and its fusions."""

import copy
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch.fx import GraphModule

from .capture import Captured, GraphRecorder

OWN, LEFT = "Thunder's part", "left to Inductor"


def take_apart(graph: Captured, script: ModuleType, keeps_tensors: bool) -> None:
    """Fills `splits` and `parts`, by running the graph's script on its own inputs."""
    import thunder
    from thunder.dynamo import ThunderCompiler

    recorder, options = GraphRecorder(keeps_tensors), script.RECORD["thunder"]
    fusions = _fusion_spy(recorder)

    def backend(module: GraphModule, examples: Any) -> Callable[..., Any]:
        compiler = ThunderCompiler(**options, transforms=[fusions])
        compiled, (found,) = compiler(module, examples), compiler.subgraph_infos
        graph.splits = [
            ": ".join(filter(None, [reason.info, reason.exception])).partition("\n")[0]
            for reason in found.split_reasons
        ]
        if not graph.splits:
            return compiled
        split = found.original_split_graph_module.split_graph_module
        for name, part in list(split.named_children()):
            owner = found.submodule_to_compiled_functions[part].compiler.name
            delattr(split, name)
            setattr(split, name, recorder.watch(part, OWN if owner == "THUNDER" else LEFT))

        def both(*args: Any) -> Any:
            split(*(arg.clone() if isinstance(arg, torch.Tensor) else arg for arg in args))
            return compiled(*args)

        return both

    def executor(module: Any) -> Any:
        return script.with_dynamic_sizes(torch.compile(module, backend=backend, dynamic=False))

    if "thunderfx" not in script.RECORD["executors"]:
        executor = lambda module: thunder.jit(module, **options, transforms=[fusions])  # noqa: E731
    try:
        script.results(script.as_recorded(executor))
    finally:
        graph.parts = list(recorder.graphs.values())


def _fusion_spy(recorder: GraphRecorder) -> Any:
    """A transform that has each fusion also run as torch's operations, which are captured."""
    from thunder.core.trace import from_trace
    from thunder.core.transform_common import Transform

    def spied(call: Any) -> Any:
        ((name, fused),) = call._call_ctx.items()
        plain = torch.compile(
            _in_torch(call),
            backend=lambda module, _: recorder.watch(module, f"fusion {name}"),
            dynamic=False,
        )

        def both(*args: Any) -> Any:
            with (
                torch.no_grad(),
                torch.autocast("cuda", enabled=False),
                torch.autocast("cpu", enabled=False),
            ):
                plain(*(a.detach().clone() if isinstance(a, torch.Tensor) else a for a in args))
            return fused(*args)

        call = copy.copy(call)
        call._call_ctx = {name: both}
        return call

    def transform(_: Any, trace: Any, **__: Any) -> Any:
        changed = from_trace(trace)
        changed.bound_symbols = [spied(c) if c.sym.is_fusion else c for c in trace.bound_symbols]
        return changed

    return type("FusionSpy", (Transform,), {"transform_trace_post_optimization": transform})()


def _in_torch(fusion: Any) -> Callable[..., Any]:
    from thunder.core import prims
    from thunder.core.codeutils import SigInfo
    from thunder.core.trace import TraceCtx, tracectx
    from thunder.executors.passes import transform_for_execution
    from thunder.executors.torchex import ex

    def names(calls: Any) -> set[str]:
        own = {out.name for call in calls for out in call.flat_proxy_outs}
        return own.union(*(names(call.subsymbols) for call in calls))

    trace, given = TraceCtx(None), [arg.name for arg in fusion.args]
    trace.args, trace.kwargs = list(fusion.args), {}
    trace.names = {*given, *names(fusion.subsymbols)}
    trace._siginfo = SigInfo("fusion")
    trace._siginfo.args = [(name, None) for name in given]
    with tracectx(trace):
        for arg in fusion.args:
            prims.unpack_trivial(arg, name=arg.name)
    trace.bound_symbols += fusion.subsymbols
    trace.bound_symbols.append(prims.python_return.bind(fusion.flat_proxy_outs, output=None))
    return transform_for_execution(trace, (ex,)).python_callable(include_decorators=False)
