"""An image classifier of timm."""

import difflib
from typing import Any

import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..base import BuildRequest, Model, Structure, WorkloadError
from .blocks import find_blocks
from .samples import fixed_batches, fresh_batches, images
from .specs import TimmSpec
from .weights import weightless


class Classifier(nn.Module):
    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, pixels: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self.net(pixels).float(), labels)


def build(spec: TimmSpec, request: BuildRequest) -> Model:
    torch.manual_seed(request.seed)
    net = _create(spec, spec.pretrained).to(request.device, request.dtype)
    channels, *size = net.pretrained_cfg["input_size"]
    size = [spec.image_size] * 2 if spec.image_size else size
    # Without a head, the features stand for the logits.
    classes = net.num_classes or net.num_features
    sample = images((channels, *size), classes, spec.channels_last)
    return Model(
        module=Classifier(net),
        batches=fixed_batches(request, sample),
        structure=Structure(find_blocks(net, None)),
        rows=request.batch_size,
        seq_len=None,
        stream=fresh_batches(spec, request, sample),
        architecture=type(net).__name__,
        task="image_classification",
    )


def count_parameters(spec: TimmSpec) -> int:
    with weightless():
        return sum(parameter.numel() for parameter in _create(spec, False).parameters())


def _create(spec: TimmSpec, pretrained: bool) -> Any:
    name = spec.id.removeprefix("timm/")
    if not timm.is_model(name):
        near = difflib.get_close_matches(name, timm.list_models())
        hint = f". The nearest are {', '.join(near)}" if near else ""
        raise WorkloadError(f"timm has no model called {name}{hint}")
    config: Any = timm.get_pretrained_cfg(name)
    resized = spec.image_size and config and config.fixed_input_size
    options: dict[str, Any] = {"img_size": spec.image_size} if resized else {}
    return timm.create_model(name, pretrained, **options)
