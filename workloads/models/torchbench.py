"""A model of TorchBench: its module and inputs, under our strategies and our optimizer."""

import difflib
import importlib
import pkgutil

from ..base import BuildRequest, Model, WorkloadError
from ..usercalls import seed_everything
from .file import adopt
from .specs import TorchBenchSpec

PACKAGE = "torchbenchmark.models"


def build(spec: TorchBenchSpec, request: BuildRequest) -> Model:
    found = pkgutil.iter_modules(importlib.import_module(PACKAGE).__path__)
    names = {entry.name.lower(): entry.name for entry in found if entry.ispkg}
    if spec.id.lower() not in names:
        near = difflib.get_close_matches(spec.id.lower(), names, n=1)
        hint = f". Did you mean {names[near[0]]}?" if near else ""
        raise WorkloadError(f"TorchBench has no model called {spec.id}{hint}")
    kind = importlib.import_module(f"{PACKAGE}.{names[spec.id.lower()]}").Model
    seed_everything(request.seed)
    # Its `eval` would choose half precision on a GPU by itself.
    benchmark = kind(test="train", device=request.device.type, batch_size=request.batch_size)
    return adopt(benchmark.get_module(), "get_module", request, rows=benchmark.batch_size)
