"""What the language models of other packages have in common."""

from collections.abc import Iterator

from torch import nn

from ..base import Flops, WorkloadError


def check_length(seq_len: int, positions: int | None, name: str) -> None:
    if positions is not None and seq_len > positions:
        raise WorkloadError(f"seq_len={seq_len} is beyond the {positions} positions of {name}")


def count_flops(
    module: nn.Module, attention_width: int, expert_share: float, rows: int, seq_len: int
) -> Flops:
    """As for the built-in models. `attention_width` is the sum over all layers.

    A frozen weight costs half as much in backward, since only its input gets a gradient.
    """
    forward = 4.0 * attention_width * seq_len
    backward = 2 * forward
    for name, weight in _matrices(module):
        routed = ".experts." in name and "shared" not in name
        product = 2 * weight.numel() * (expert_share if routed else 1)
        forward, backward = forward + product, backward + product * (1 + weight.requires_grad)
    return Flops(round(forward * rows * seq_len), round(backward * rows * seq_len))


def _matrices(module: nn.Module) -> Iterator[tuple[str, nn.Parameter]]:
    """A tied weight counts where it is the head, and not where it is looked up."""
    for path, owner in module.named_modules():
        if not isinstance(owner, nn.Embedding):
            for name, weight in owner.named_parameters(recurse=False):
                if weight.ndim > 1 and "bias" not in name:
                    yield f"{path}.{name}", weight
