"""Puts a precision into effect."""

import torch

from ..results.case import Case
from ..settings.training import PRECISIONS


def device_type(device: str) -> str:
    """torch's name for a case's `device`."""
    return str(torch.accelerator.current_accelerator()) if device == "accelerator" else device


def weights_dtype(case: Case) -> torch.dtype:
    return getattr(torch, PRECISIONS[case.precision].weights)


def set_tf32(case: Case) -> None:
    """Sets both switches either way: cuDNN's is on by default, and a user's file may set them."""
    tf32 = PRECISIONS[case.precision].tf32
    torch.set_float32_matmul_precision("high" if tf32 else "highest")
    torch.backends.cudnn.allow_tf32 = tf32


def autocast(case: Case) -> torch.autocast:
    name = PRECISIONS[case.precision].autocast
    dtype = None if name is None else getattr(torch, name)
    return torch.autocast(device_type(case.device), dtype, enabled=dtype is not None)


def loss_scaler(case: Case) -> torch.amp.GradScaler:
    """A scaler that does nothing unless the precision needs one."""
    enabled = PRECISIONS[case.precision].loss_scaling
    return torch.amp.GradScaler(device_type(case.device), enabled=enabled)
