"""Long chains of trivial operations, which show the cost of dispatch and launch."""

from torch import Tensor

from ..base import Batch, Flops
from .base import Operator, OpRequest
from .inputs import Maker, eager_and_compiled
from .specs import ChainSpec


def build(spec: ChainSpec, request: OpRequest) -> Operator:
    make, depth = Maker(request), spec.depth

    def adds(x: Tensor, y: Tensor) -> Tensor:
        for _ in range(depth):
            x = x + y
        return x

    def reshapes(x: Tensor) -> Tensor:
        for link in range(depth):
            shape = make.shape if link % 2 else (-1,)
            x = x.view(shape) if spec.link == "view" else x.reshape(shape)
        return x

    x = make.normal(*make.shape)
    if spec.link != "add":
        return Operator(eager_and_compiled(reshapes), Batch((x,)), bytes_known=False)
    inputs = Batch((x, make.normal(*make.shape)))
    return Operator(eager_and_compiled(adds), inputs, flops=Flops(depth * x.numel(), None))
