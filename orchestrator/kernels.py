"""The project's Triton kernels, for use in your own model. docs/kernels.md describes them."""

import importlib.util

if importlib.util.find_spec("triton") is None:
    raise ModuleNotFoundError(
        "orchestrator.kernels needs Triton. Install it: pip install triton", name="triton"
    )

from .executors.triton_hf import patch_transformers
from .workloads.kernels.activations import geglu, swiglu
from .workloads.kernels.entropy import cross_entropy
from .workloads.kernels.fp8 import fp8_quantise
from .workloads.kernels.linear_entropy import linear_cross_entropy
from .workloads.kernels.matmuls import tuned_matmuls
from .workloads.kernels.norms import add_layer_norm, add_rms_norm, layer_norm, rms_norm
from .workloads.kernels.rotary import rope

__all__ = [
    "add_layer_norm",
    "add_rms_norm",
    "cross_entropy",
    "fp8_quantise",
    "geglu",
    "layer_norm",
    "linear_cross_entropy",
    "patch_transformers",
    "rms_norm",
    "rope",
    "swiglu",
    "tuned_matmuls",
]
