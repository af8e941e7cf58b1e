"""A model whose code changes the process, and fails if it finds such a change."""

import torch
from torch import nn

KEPT = []


def state():
    return (
        torch.get_default_dtype(),
        torch.get_num_threads(),
        torch.backends.cudnn.benchmark,
        torch.backends.cuda.flash_sdp_enabled(),
        torch.are_deterministic_algorithms_enabled(),
        torch._dynamo.config.recompile_limit,
        torch._inductor.config.max_autotune,
    )


torch.backends.cudnn.benchmark = True
AT_IMPORT = state()


def make():
    assert state() == AT_IMPORT and not KEPT
    torch.set_default_dtype(torch.float64)
    torch.set_num_threads(torch.get_num_threads() + 1)
    torch.backends.cudnn.benchmark = False
    torch.backends.cuda.enable_flash_sdp(False)
    torch.use_deterministic_algorithms(True, warn_only=True)
    torch._dynamo.config.recompile_limit = 99
    torch._inductor.config.max_autotune = True
    module = nn.Linear(4, 4)
    if torch.initial_seed() == 2:
        KEPT.append(module)
    return module, (torch.ones(2, 4),)
