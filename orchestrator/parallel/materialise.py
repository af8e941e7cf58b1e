"""Gives storage and values to a module that was built on the meta device."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor


@torch.no_grad()
def materialise(
    module: nn.Module,
    initialise: Callable[[str, Tensor], None],
    device: torch.device,
    storage: torch.device,
) -> None:
    """Values are made on `device`, one full parameter at a time, and kept on `storage`."""
    first_names = {id(parameter): name for name, parameter in module.named_parameters()}
    sources = {
        name: first_names[id(parameter)]
        for name, parameter in module.named_parameters(remove_duplicate=False)
    }
    buffers = dict(module.named_buffers(remove_duplicate=False))
    module.to_empty(device=storage)
    # Only parameters are without values. Offloading leaves buffers on the device.
    for name, buffer in buffers.items():
        owner, _, attribute = name.rpartition(".")
        setattr(module.get_submodule(owner), attribute, buffer.to(device))
    # to_empty gives each holder of a tied weight a tensor of its own.
    for name, source in sources.items():
        if name != source:
            owner, _, attribute = name.rpartition(".")
            setattr(module.get_submodule(owner), attribute, module.get_parameter(source))

    for name, parameter in module.named_parameters():
        if not isinstance(parameter, DTensor):
            initialise(name, parameter)
            continue
        full = torch.empty(parameter.shape, dtype=parameter.dtype, device=device)
        initialise(name, full)
        mesh, placements = parameter.device_mesh, parameter.placements
        own = distribute_tensor(full, mesh, placements, src_data_rank=None)
        parameter.to_local().copy_(own.to_local())
