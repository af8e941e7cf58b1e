"""Builds this rank's copy of a case's model."""

import torch

from ..records.case import Case
from ..records.layout import Layout
from ..workloads.base import Model, Request
from ..workloads.models.specs import FAMILIES
from ..workloads.seeds import derive_seed
from . import numerics
from .world import World


def build_model(case: Case, world: World) -> Model:
    spec = FAMILIES[case.workload_args["family"]](**case.workload_args)
    layout = Layout.of(case)
    request = Request(
        device=world.device,
        dtype=numerics.weights_dtype(case),
        batch_size=case.batch_size,
        seq_len=case.seq_len,
        seed=case.seed,
        micro_batches=case.grad_accum,
        rank=layout.data_rank(world.rank),
        ranks=layout.data,
        compute_dtype=getattr(torch, case.dtype),
    )
    model = spec.build(request)
    # After the build, so that the case has the last word over what a user's file sets at import.
    numerics.set_tf32(case)
    # Ranks start from the same weights, and must not also share their dropout masks.
    torch.manual_seed(derive_seed(case.seed, f"rank {world.rank}"))
    # A model that is in training mode already keeps the parts that its author put in eval mode.
    if case.phase == "inference":
        model.module.eval()
    elif not model.module.training:
        model.module.train()
    return model
