"""The configurations that search=best chooses among."""

from ..benchmarks.emulation import network
from ..benchmarks.model.config import ModelConfig
from ..config.suite import Suite, Words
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
