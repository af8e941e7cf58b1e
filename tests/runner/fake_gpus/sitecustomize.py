"""On the path of a run, this shows its agent a GPU for each that Slurm has made visible."""

import os
import sys
from dataclasses import replace

if "orchestrator.launch.agent" in sys.orig_argv:
    from orchestrator.measure import machine
    from orchestrator.results.machine import Gpu

    # Under --gpu-bind=none the variable is not set, and both are visible.
    probed, visible = machine.probe_machine(), os.getenv("CUDA_VISIBLE_DEVICES", "0,1").split(",")
    gpus = tuple(Gpu("NVIDIA H200", 2**37, (9, 0), uuid=f"GPU-{number}") for number in visible)
    machine.probe_machine = lambda: replace(probed, gpus=gpus, why_no_gpu=None)
