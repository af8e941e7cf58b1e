"""precision=fp8: torchao's linear layers in place of torch's."""

from collections import Counter
from dataclasses import replace

from torch import nn

from ..workloads.base import WorkloadError

# Where a small error decides a token or an expert. torchtitan leaves them out too.
KEPT = ("head", "lm_head", "router")
# FP8 matmuls take no other sizes.
MULTIPLE = 16


def convertible(module: nn.Module) -> set[nn.Module]:
    """The layers that run in FP8."""
    uses = Counter(id(p) for _, p in module.named_parameters(remove_duplicate=False))
    return {
        layer
        for name, layer in module.named_modules()
        if type(layer) is nn.Linear
        and name.rpartition(".")[2] not in KEPT
        and uses[id(layer.weight)] == 1
        and not any(size % MULTIPLE for size in layer.weight.shape)
    }


def convert(module: nn.Module, recipe: str, all_gather: bool = False) -> dict[str, int]:
    """Changes `module` in place. Returns how many linear layers are in FP8, and how many not."""
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    if type(module) is nn.Linear:
        raise WorkloadError("precision=fp8 cannot replace the model itself. Put it in a Sequential")
    layers = [part for part in module.modules() if isinstance(part, nn.Linear)]
    chosen = convertible(module)
    if not chosen:
        raise WorkloadError(
            f"precision=fp8 found no nn.Linear but a head with sizes that {MULTIPLE} divides"
        )
    # The padding is for a number of tokens that 16 does not divide, and costs nothing otherwise.
    config = replace(Float8LinearConfig.from_recipe_name(recipe), pad_inner_dim=True)
    config = replace(config, enable_fsdp_float8_all_gather=all_gather)
    # An executor may have put its own FP8 kernels into a layer.
    left = {layer for layer in chosen if not getattr(layer, "in_fp8", False)}
    convert_to_float8_training(
        module, config=config, module_filter_fn=lambda layer, _: layer in left
    )
    return {"fp8_linears": len(chosen), "other_linears": len(layers) - len(chosen)}


def scale_weights(module: nn.Module) -> None:
    """After an update: the scales for FP8 all-gathers, in one all-reduce for all weights."""
    from torchao.float8 import precompute_float8_dynamic_scale_for_fsdp

    precompute_float8_dynamic_scale_for_fsdp(module)
