"""ResNet v1.5 as a plain single-device module."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..base import BuildRequest, Model, Structure
from .samples import fixed_batches, fresh_batches, images
from .specs import ResNetSpec


def convolution(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Sequential:
    layer = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
    return nn.Sequential(layer, nn.BatchNorm2d(outputs))


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, inner: int, stride: int, first: bool) -> None:
        super().__init__()
        self.shortcut = convolution(inputs, 4 * inner, 1, stride) if first else nn.Identity()
        self.narrow = convolution(inputs, inner, 1)
        self.spatial = convolution(inner, inner, 3, stride)
        self.widen = convolution(inner, 4 * inner, 1)

    def forward(self, x: Tensor) -> Tensor:
        y = self.widen(self.spatial(self.narrow(x).relu_()).relu_())
        return (y + self.shortcut(x)).relu_()


class ResNet(nn.Module):
    """Maps images and labels to the mean cross entropy."""

    def __init__(self, spec: ResNetSpec) -> None:
        super().__init__()
        self.stem = convolution(3, spec.width, 7, 2)
        self.blocks, channels = nn.ModuleList(), spec.width
        for stage, count in enumerate(spec.stages):
            for number in range(count):
                stride = 2 if stage and not number else 1
                self.blocks.append(Bottleneck(channels, spec.width << stage, stride, not number))
                channels = 4 * spec.width << stage
        self.head = nn.Linear(channels, spec.classes)

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        x = F.max_pool2d(self.stem(images).relu_(), 3, 2, 1)
        for block in self.blocks:
            x = block(x)
        return F.cross_entropy(self.head(x.mean((2, 3))).float(), labels)


def build(spec: ResNetSpec, request: BuildRequest) -> Model:
    torch.manual_seed(request.seed)
    # The weights stay contiguous, as FSDP needs them. The images' format carries through.
    module = ResNet(spec).to(request.device, request.dtype)
    sample = images((3, spec.image_size, spec.image_size), spec.classes, spec.channels_last)
    return Model(
        module=module,
        batches=fixed_batches(request, sample),
        structure=Structure(blocks=tuple(module.blocks)),
        rows=request.batch_size,
        seq_len=None,
        stream=fresh_batches(spec, request, sample),
    )
