"""The configurations that search=best chooses among."""

import math
from collections.abc import Iterator, Sequence
from statistics import median

from ..benchmarks.emulation import network
from ..benchmarks.emulation.arithmetic import least_bytes, room_bytes, trial_s
from ..benchmarks.emulation.kind import EmulatedBenchmark
from ..benchmarks.model.config import FINAL_LAUNCHES, Best, ModelConfig
from ..config.suite import Suite, Words
from ..display.text import plural
from ..settings.common import CommonConfig
from ..settings.training import WITHOUT_GRADIENTS
from ..workloads.models.specs import TransformerSpec

# What search=best tries for a key that the user leaves open.
SEARCH_AXES = {
    "strategy": ("ddp", "fsdp"),
    "checkpointing": ("none", "selective", "full"),
    "executor": ("eager", "compile"),
}
# And for the tensor, pipeline and expert degrees of an emulated job.
LAYOUT_DEGREES = (1, 2, 4, 8)


def search_space(point: Words, config: CommonConfig) -> list[Words]:
    """`point`, with each value of the keys that it leaves open."""
    assert isinstance(config, ModelConfig)
    untouched = {
        "strategy": config.strategy.name == "single" and config.phase != "generate",
        "checkpointing": config.checkpointing == "none" and config.phase not in WITHOUT_GRADIENTS,
        "executor": config.executor.name == "eager",
    }
    axes: dict[str, tuple[str, ...]] = {
        key: values for key, values in SEARCH_AXES.items() if untouched[key] and key not in point
    }
    open_layout = "strategy" in axes or config.strategy.name == "mesh"
    if config.emulate and open_layout and isinstance(config.model, TransformerSpec):
        node = network.describe(config.network, "auto", None)["ranks_per_node"]
        axes |= {"strategy": ("mesh",)} if "strategy" in axes else {}
        for name, most in (("tensor", node), ("pipeline", max(LAYOUT_DEGREES))):
            if f"strategy.{name}" not in point and getattr(config.strategy, name, 1) == 1:
                axes[f"strategy.{name}"] = tuple(str(n) for n in LAYOUT_DEGREES if n <= most)
        if (
            getattr(config.model, "mlp", None) == "moe"
            and "strategy.expert" not in point
            and getattr(config.strategy, "expert", 1) == 1
        ):
            axes["strategy.expert"] = tuple(map(str, LAYOUT_DEGREES))
    return Suite(settings=point).points(axes)


def search_effort(configs: Sequence[CommonConfig]) -> Iterator[str]:
    """For a dry run: how many trials search=best may take, and for an emulation about how long."""
    first = configs[0]
    if not isinstance(first, ModelConfig) or not isinstance(search := first.search, Best):
        return
    finals = search.finalists * max(FINAL_LAUNCHES, first.replicates)
    yield f"It runs at most {plural(search.trials, 'trial')}, and {finals} launches of finalists."
    if not first.emulate:
        return
    kind = EmulatedBenchmark()
    cases = [kind.assumed_case(own) for own in configs if isinstance(own, ModelConfig)]
    limit = search.memory_limit_gib and search.memory_limit_gib * 2**30
    fitting = [own for own in cases if least_bytes(own) <= (limit or room_bytes(own) or math.inf)]
    if len(fitting) < len(cases):
        yield f"By arithmetic, {len(cases) - len(fitting)} of these cannot fit at any batch size."
    if times := list(filter(None, map(trial_s, fitting))):
        whole = min(median(times) * (search.trials + finals), search.budget_s or math.inf)
        device = "one CPU" if first.device == "cpu" else "an H100"
        yield (
            f"By a rough estimate for {device}, a trial takes {median(times):,.0f} s and the "
            f"search up to {math.ceil(whole / 60):,} min. search.budget_s sets a limit."
        )
