"""graphs=true in a worker: a few steps of a model that is built anew, with its graphs captured."""

from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from torch import nn

from ..launch.beacon import Beacon
from ..measure.compilation import CompileWatch
from ..plan.execschema import Compile
from ..records import folder
from ..records.case import STEP_SWITCHES, Case
from ..runtime.build import build_model
from ..runtime.executors.thunder import thunder_settings
from ..runtime.parallel import parallelise
from ..runtime.phases import Passes, make_step
from ..runtime.world import World
from . import report
from .capture import Recorder
from .scripts import Writer

# The second may recompile what has changed since the first, and the third is like all later ones.
STEPS = 3


def capture(
    case: Case, world: World, beacon: Beacon, on_built: Callable[[nn.Module], None]
) -> report.Seen:
    case = _compiling(case)
    recorder = Recorder((case.graph_options or {})["inputs"] == "saved")
    CompileWatch(beacon)
    model = build_model(case, world)
    on_built(model.module)
    passes = Passes(parallelise(model, case, world), case)
    step = make_step(passes, world)
    with passes.parallel.executor.context(), recorder.recording():
        for _ in range(STEPS):
            beacon.tick()
            recorder.start_step()
            if step.prepare is not None:
                step.prepare()
            step.run()
    return report.Seen.by(recorder)


def write(case: Case, seen: report.Seen, world: World, beacon: Beacon, root: Path) -> Any:
    """On rank 0, the report before any graph is timed."""
    earlier = world.share([graph.key for graph in seen.graphs])[: world.rank]
    for graph in seen.graphs:
        if any(graph.key in keys for keys in earlier):
            graph.tensors.clear()
    ranks, options = world.gather(seen), case.graph_options or {}
    if ranks is None:
        return None
    executors = report.by_name(options["executors"])
    thunder = thunder_settings(case.executor_args) if case.executor == "thunderfx" else {}
    writer = Writer(root, folder.stem_of(case), executors, options["format"] == "pytest", thunder)
    with CompileWatch(beacon).unseen():
        found = report.write_out(ranks, writer, beacon.tick)
    return found | {"steps": STEPS, "executors": list(executors)}


def _compiling(case: Case) -> Case:
    """Without CUDA graphs or tuning, and with torch.compile where the executor has none."""
    options = {key: value for key, value in case.executor_args.items() if key not in STEP_SWITCHES}
    if case.executor in ("eager", "cudagraphs", "flaggems"):
        plain = {key: value for key, value in asdict(Compile()).items() if key != "name"}
        return replace(case, executor="compile", executor_args=plain)
    return replace(
        case, executor_args=options | ({"compile": True} if "compile" in options else {})
    )
