"""A worker's part in an operator benchmark: it measures each group, and reports as it goes."""

import gc
import os

import torch

from ..launch import variables
from ..launch.beacon import Stage
from ..launch.orders import Desk
from ..runtime.world import own_device
from ..workloads.userfiles import load_function
from .footprint import cap_host_memory
from .groups import measure_group
from .rig import Rig


def serve(desk: Desk) -> None:
    need = desk.job.need
    device = own_device(need)
    torch.zeros(1, device=device)
    rig = Rig(device, desk.beacon, desk.job.files)
    desk.beacon.enter(Stage.CONSTRUCTION)
    if need.file:
        load_function(need.file)
    if device.type == "cpu":
        cap_host_memory()
    gc.collect()
    gc.freeze()
    for groups in desk.orders():
        desk.report(variables=variables.recorded(os.environ))
        for number, group in enumerate(groups, start=1):
            desk.beacon.enter(Stage.OPERATOR, number)
            measured = measure_group(
                rig, group, lambda names, first: desk.report(variants=names, reference=first)
            )
            desk.report(measured=measured)
