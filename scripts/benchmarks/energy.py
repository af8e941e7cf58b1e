"""Compares `energy_j` with an integral of nvidia-smi's power, and shows what sampling costs a step.

    python scripts/benchmarks/energy.py [--seconds 30] [--pairs 12]

Both train GPT-2 124M on one GPU. The power sensor that nvidia-smi reads is not the energy counter
that the product reads. Blocks of steps with and without sampling alternate in one process. Exit
status 1 means that a target was missed.
"""

import argparse
import io
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch

import orchestrator
from orchestrator.measure import nvml
from orchestrator.measure.loop import LAUNCH_SAMPLES
from orchestrator.measure.telemetry import Telemetry

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from scripts.benchmarks.script_overhead import Loop, trainer

ENERGY_TARGET, TIME_TARGET = 0.03, 0.003
# About the step of the model below on an H100.
STEP_S = 0.08
SAMPLER = "nvidia-smi -i 0 --query-gpu=timestamp,power.draw.instant --format=csv,nounits -lms 20"


def energy_error(seconds: float) -> float:
    steps = round(seconds / STEP_S)
    words = ["model=gpt2", "device=cuda", "world_size=1", "batch_size=32", f"steps={steps}"]
    with tempfile.TemporaryDirectory() as out, tempfile.TemporaryFile("w+") as log:
        with subprocess.Popen(SAMPLER.split(), stdout=log) as sampler:
            try:
                ours = orchestrator.run([*words, "warmup=20", f"out={out}"]).iloc[0]
            finally:
                sampler.terminate()
        log.seek(0)
        whole_lines = log.read().rpartition("\n")[0]
    samples = pd.read_csv(io.StringIO(whole_lines), names=["at", "watts"], header=0)
    at, watts = pd.to_datetime(samples["at"]), samples["watts"].to_numpy(float)
    times = (at - at[0]).dt.total_seconds().to_numpy()
    # A few more steps follow the timed ones, and then the power falls.
    step_s = ours["step_ms_mean"] / 1e3
    end = times[watts > (watts.min() + watts.max()) / 2][-1] - LAUNCH_SAMPLES * step_s
    inside = (end - steps * step_s <= times) & (times <= end)
    joules = float(np.sum(np.diff(times[inside]) * watts[inside][1:])) / steps
    error = ours["energy_j"] / joules - 1
    print(
        f"energy_j {ours['energy_j']:.2f} J a step against {joules:.2f}, {error:+.2%} "
        f"({inside.sum():,} samples over {steps * step_s:.1f} s, at {ours['power_w']:.0f} W)",
        flush=True,
    )
    return error


def sampling_cost(pairs: int) -> float:
    loop = Loop(layers=12, batch=(16, 1024), compiled=False, steps=20, target=TIME_TARGET)
    train, gpu = trainer(loop), nvml.Device(str(torch.cuda.get_device_properties().uuid))

    def step_ms(sampled: bool) -> float:
        with Telemetry(gpu if sampled else None):
            began = time.perf_counter()
            train(loop.steps)
            torch.cuda.synchronize()
            return (time.perf_counter() - began) * 1e3 / loop.steps

    step_ms(True), step_ms(False)
    rounds = [{own: step_ms(own) for own in (n % 2 == 0, n % 2 == 1)} for n in range(pairs)]
    low, slower, high = statistics.quantiles(own[True] / own[False] - 1 for own in rounds)
    print(
        f"sampling on {torch.cuda.get_device_name()}: {slower:+.2%} of a step of "
        f"{statistics.median(own[False] for own in rounds):.2f} ms "
        f"(median of {pairs} pairs, quartiles {low:+.2%} and {high:+.2%})"
    )
    return slower


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("--pairs", type=int, default=12)
    options = parser.parse_args()
    error, slower = energy_error(options.seconds), sampling_cost(options.pairs)
    return int(abs(error) > ENERGY_TARGET or abs(slower) > TIME_TARGET)


if __name__ == "__main__":
    sys.exit(main())
