"""What each precision means. A name means the same under every strategy and executor."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType


@dataclass(frozen=True)
class Numerics:
    weights: str = "float32"
    autocast: str | None = None
    tf32: bool = False
    loss_scaling: bool = False

    @property
    def compute(self) -> str:
        """The dtype of the matrix products."""
        return self.autocast or self.weights


PRECISIONS: Mapping[str, Numerics] = MappingProxyType(
    {
        "fp32": Numerics(),
        "tf32": Numerics(tf32=True),
        "bf16-mixed": Numerics(autocast="bfloat16"),
        "fp16-mixed": Numerics(autocast="float16", loss_scaling=True),
        "bf16": Numerics(weights="bfloat16"),
        # What runtime/fp8.py does not convert is as under bf16-mixed.
        "fp8": Numerics(autocast="bfloat16"),
    }
)
