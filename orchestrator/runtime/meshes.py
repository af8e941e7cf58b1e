"""The device meshes of a layout."""

from dataclasses import dataclass

from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from ..records.layout import Layout


@dataclass(frozen=True)
class Meshes:
    """None where the degree is 1. Weights are sharded over context ranks too."""

    data: DeviceMesh | None
    tensor: DeviceMesh | None
    context: DeviceMesh | None
    pipeline: DeviceMesh | None


def make_meshes(layout: Layout, device_type: str) -> Meshes:
    shards = layout.shard * layout.context
    whole = init_device_mesh(
        device_type,
        (layout.pipeline, layout.replicate, shards, layout.tensor),
        mesh_dim_names=("pipeline", "replicate", "shard", "tensor"),
    )
    context = None
    if layout.context > 1:
        sizes = (layout.pipeline * layout.data, layout.context, layout.tensor)
        names = ("outer", "context", "inner")
        context = init_device_mesh(device_type, sizes, mesh_dim_names=names)["context"]
    data = whole["replicate", "shard"] if layout.replicate > 1 else whole["shard"]
    return Meshes(
        data=data if data.size() > 1 else None,
        tensor=whole["tensor"] if layout.tensor > 1 else None,
        context=context,
        pipeline=whole["pipeline"] if layout.pipeline > 1 else None,
    )
