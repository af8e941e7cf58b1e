"""graphs=true in a worker: a few steps of a model that is built anew, with its graphs captured."""

from contextlib import closing
from pathlib import Path

from ...executors.base import SWITCHES
from ...executors.compile import Compile
from ...executors.registry import executor_of
from ...executors.thunder import ThunderFx
from ...graphs.capture import GraphRecorder
from ...graphs.scripts import Seen, Writer, by_name, write_out
from ...measure.compilation import CompileWatch
from ...measure.heartbeat import Heartbeat
from ...measure.reset import OnBuilt
from ...parallel.mesh import World
from ...results import folder
from ...results.case import Case
from ...results.graph_report import GraphReport
from ...settings.case_options import stored_options
from .build import build_model
from .feed import Feed
from .parallelise import parallelise
from .phases import Passes, make_step

# The second may recompile what has changed since the first, and the third is like all later ones.
STEPS = 3


def capture(case: Case, world: World, heartbeat: Heartbeat, on_built: OnBuilt) -> Seen:
    case = _compiling(case)
    recorder = GraphRecorder((case.graph_options or {})["inputs"] == "saved")
    CompileWatch(heartbeat)
    model = build_model(case, world)
    on_built(model.module)
    passes = Passes(parallelise(model, case, world), case)
    feed = Feed(model, passes)
    step = feed.around(make_step(passes, world))
    with closing(feed), passes.parallel.hooks.context(), recorder.recording():
        for _ in range(STEPS):
            heartbeat.tick()
            recorder.start_step()
            step()
    return Seen.by(recorder)


def write(
    case: Case, seen: Seen, world: World, heartbeat: Heartbeat, root: Path
) -> GraphReport | None:
    """On rank 0, the report before any graph is timed."""
    earlier = world.share([graph.key for graph in seen.graphs])[: world.rank]
    for graph in seen.graphs:
        if any(graph.key in keys for keys in earlier):
            graph.tensors.clear()
    ranks, options = world.gather(seen), case.graph_options or {}
    if ranks is None:
        return None
    executors = by_name(options["executors"])
    spec = executor_of(case)
    thunder = spec.jit_options if isinstance(spec, ThunderFx) else {}
    writer = Writer(root, folder.stem_of(case), executors, options["format"] == "pytest", thunder)
    with CompileWatch(heartbeat).unseen():
        return write_out(ranks, writer, STEPS, list(executors), heartbeat.tick)


def _compiling(case: Case) -> Case:
    """Without CUDA graphs or tuning, and with torch.compile where the executor has none."""
    spec = executor_of(case).for_graph_capture() or Compile(name="compile")
    options = stored_options("executor", spec, but=("name", *SWITCHES))
    return case.replace(executor=spec.name, executor_args=options)
