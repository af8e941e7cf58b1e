"""A worker's part in an operator benchmark: it measures each group, and reports as it goes."""

import gc
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from ..launch import variables
from ..launch.beacon import Beacon, Stage
from ..records.files import to_json
from ..records.group import Group
from ..workloads.userfiles import load_function
from .footprint import cap_host_memory
from .groups import measure_group
from .rig import Rig


def serve(groups: Sequence[Group], stream: Path, beacon: Beacon) -> None:
    case = groups[0].case
    device = torch.device("cuda", 0) if case.device == "cuda" else torch.device("cpu")
    if device.type == "cuda":
        torch.zeros(1, device=device)
    rig = Rig(device, beacon)
    beacon.enter(Stage.CONSTRUCTION)
    if case.workload_args["family"] == "file":
        load_function(case.workload_args["path"])
    if device.type == "cpu":
        cap_host_memory()
    gc.collect()
    gc.freeze()
    with stream.open("a", encoding="utf-8") as file:

        def send(**message: Any) -> None:
            print(to_json(message), file=file, flush=True)

        send(variables=variables.recorded(os.environ))
        for number, group in enumerate(groups, start=1):
            beacon.enter(Stage.OPERATOR, number)
            measured = measure_group(
                rig, group, lambda names, first: send(variants=names, reference=first)
            )
            send(measured=measured)
    beacon.enter(Stage.DONE)
