"""What the numbers of a shape mean for each kind of operator, and the built-in shapes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from .base import Shape


@dataclass(frozen=True)
class ShapeLayout:
    """`dims` names the numbers, with `*` for any count of them.

    `entries` are where a shape file is searched after the operator's own name; they are the names
    that FlagGems uses. The level `comprehensive` is `core` and `more` together.
    """

    dims: str
    entries: tuple[str, ...]
    core: Sequence[Shape]
    more: Sequence[Shape]
    # Other lengths that are understood, each with its translation.
    other_forms: Mapping[int, Callable[[Shape], Shape]] | None = None

    @property
    def names(self) -> list[str]:
        return self.dims.split(", ")

    def fit(self, shape: Shape) -> Shape | None:
        """`shape` in this layout, or None if it has the wrong number of dimensions."""
        if translate := (self.other_forms or {}).get(len(shape)):
            return translate(shape)
        named = len(self.names) - self.names.count("*")
        return shape if len(shape) == named or ("*" in self.names and len(shape) > named) else None


_TENSORS = [(2**20,), (1024, 1024), (4096, 4096)]
_ODD_TENSORS = [(1024,), (1000, 1001), (64, 512, 512), (2**28,)]
_ROWS = [(1024, 1024), (2048, 4096), (16384, 4096)], [(1, 4096), (4096, 769), (8, 2048, 8192)]
_CHANNELS = ShapeLayout(
    "N, C, *",
    ("NormBenchmark",),
    [(16, 64, 56, 56), (32, 256, 14, 14)],
    [(4, 16, 64), (2, 320, 128, 128)],
)
_MM = ShapeLayout(
    "M, N, K",
    ("BlasBenchmark",),
    [(256, 256, 256), (1024, 1024, 1024), (4096, 4096, 4096)],
    [(1, 4096, 4096), (128, 14336, 4096), (8192, 4096, 14336), (8192, 8192, 8192)],
    # FlagGems gives B, M, N, K to every matmul, and those without a batch leave B out.
    {4: lambda shape: shape[1:]},
)
_GENERIC = ("GenericBenchmark2DOnly",)

LAYOUTS: Mapping[str, ShapeLayout] = {
    "pointwise": ShapeLayout("*", ("UnaryPointwiseBenchmark",), _TENSORS, _ODD_TENSORS),
    "reduction": ShapeLayout("*", ("UnaryReductionBenchmark",), _TENSORS, _ODD_TENSORS),
    "layer_norm": ShapeLayout("*, width", _GENERIC, *_ROWS),
    "rms_norm": ShapeLayout("*, width", _GENERIC, *_ROWS),
    "add_layer_norm": ShapeLayout("*, width", _GENERIC, *_ROWS),
    "add_rms_norm": ShapeLayout("*, width", _GENERIC, *_ROWS),
    "batch_norm": _CHANNELS,
    "group_norm": _CHANNELS,
    "mm": _MM,
    "addmm": _MM,
    "fp8_mm": _MM,
    "bmm": ShapeLayout(
        "B, M, N, K",
        _MM.entries,
        [(16, 128, 128, 128), (16, 1024, 1024, 1024)],
        [(256, 1024, 1024, 64), (2, 4096, 4096, 4096)],
    ),
    "mv": ShapeLayout(
        "M, N", ("MvAndOuterBenchmark",), [(1024, 1024), (8192, 8192)], [(128256, 4096)]
    ),
    "glu": ShapeLayout(
        "*, width", ("glu",), [(1024, 4096), (4096, 14336)], [(1, 14336), (16384, 14336)]
    ),
    "cross_entropy": ShapeLayout(
        "tokens, V", _GENERIC, [(1024, 32000), (4096, 50304)], [(8192, 128256)]
    ),
    "linear_cross_entropy": ShapeLayout(
        "tokens, H, V",
        (),
        [(4096, 4096, 128256), (8192, 4096, 128256)],
        [(16384, 4096, 128256), (32768, 4096, 128256)],
        {1: lambda shape: (shape[0], 4096, 128256)},
    ),
    "margin_ranking_loss": ShapeLayout("*", (), _TENSORS, _ODD_TENSORS),
    "attention": ShapeLayout(
        "B, H, Sq, Skv, D",
        ("AttentionBenchmark",),
        [(4, 12, 1024, 1024, 64), (1, 32, 4096, 4096, 128)],
        [(4, 32, 512, 4096, 128), (1, 32, 16384, 16384, 128)],
        {4: lambda shape: (*shape[:3], *shape[2:])},
    ),
    "decode": ShapeLayout(
        "B, H, Skv, D",
        ("AttentionBenchmark",),
        [(1, 32, 4096, 128), (16, 32, 2048, 128)],
        [(64, 32, 8192, 128)],
    ),
    "rope": ShapeLayout(
        "B, H, S, D",
        ("AttentionBenchmark",),
        [(1, 32, 1024, 128), (4, 32, 4096, 128)],
        [(32, 12, 1024, 64)],
    ),
    "quantisation": ShapeLayout(
        "*, M, N", _GENERIC, [(1024, 1024), (4096, 7168)], [(7, 500), (8, 2048, 7168)]
    ),
    "embedding": ShapeLayout(
        "tokens, V, width",
        (),
        [(8192, 50304, 768)],
        [(32768, 128256, 4096)],
        {2: lambda shape: (shape[0], *shape)},
    ),
    "lora_linear": ShapeLayout("tokens, in, out", (), [(2048, 4096, 4096)], [(8192, 4096, 14336)]),
    "routed_experts": ShapeLayout(
        "tokens, width, inner", (), [(2048, 2048, 1408)], [(4096, 7168, 2048)]
    ),
    "bart_attention": ShapeLayout("B, S, E", (), [(8, 512, 1024)], [(32, 1024, 1024)]),
    "chain": ShapeLayout("*", (), [(32, 32)], [(1024, 1024)]),
    "optimizer": ShapeLayout("*", (), [(1024,), (1024, 1024)], [(4096, 4096)]),
    "file": ShapeLayout("*", (), [], []),
}
