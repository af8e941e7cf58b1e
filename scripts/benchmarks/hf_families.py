"""Runs a tiny config of each family in Transformers, and checks its FLOPs against torch's counter.

    python scripts/benchmarks/hf_families.py [--tasks causal_lm masked_lm] [--families llama bert]

The product counts without weights. The reference is FlopCounterMode on the real weights, with eager
attention and a loop over the experts. A family whose default config cannot be shrunk by the rules
of tiny_configs.py is listed as such. Exit status 1 means that a count is off by more than 2%.
"""

import argparse
import contextlib
import io
import sys
import tempfile
import warnings
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, get_args
from unittest import mock

import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode, conv_flop_count
from transformers.models.auto import modeling_auto

from orchestrator.benchmarks.base import plain_case
from orchestrator.benchmarks.model.build import as_loss, blaming_inputs
from orchestrator.benchmarks.model.count_flops import count_flops
from orchestrator.parallel.materialise import materialise
from orchestrator.workloads.base import BuildRequest, Model, WorkloadError
from orchestrator.workloads.models.hf_tasks import mapping_name
from orchestrator.workloads.models.specs import HfSpec, HfTask

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
from scripts.benchmarks.tiny_configs import LONGEST, tiny_config

TOLERANCE, MOST_PARAMETERS, SEQ_LEN, CPU = 0.02, 60_000_000, 32, torch.device("cpu")


class Outcome(NamedTuple):
    kind: str
    detail: str = ""


def reference(model: Model) -> int:
    """Its only correction is that torch counts a grouped convolution's backward as dense."""

    def convolution(output: Any, x: Any, weight: Any, *rest: Any, **_: Any) -> int:
        return conv_flop_count(x, weight, output, rest[4]) * sum(rest[7][:2])

    module: Any = model.module
    assert model.initialise is not None
    materialise(module, model.initialise, CPU, CPU)
    with contextlib.suppress(Exception):
        module.set_experts_implementation("eager")
    formulas = {torch.ops.aten.convolution_backward: convolution}
    counter: Any = FlopCounterMode(display=False, custom_mapping=formulas)
    # Its hooks on modules fail on some, and only the total is needed.
    counter.mod_tracker = mock.MagicMock(parents={"Global"})
    with sdpa_kernel(SDPBackend.MATH), counter:
        loss = as_loss(module(**model.batches[0].kwargs))
        assert loss is not None
        # Its backward computes the forward again, which is no part of a model's FLOPs.
        if module.config.model_type == "reformer":
            return 3 * counter.get_total_flops()
        loss.backward()
    return counter.get_total_flops()


def try_family(family: str, task: Any) -> Outcome:
    with tempfile.TemporaryDirectory() as folder:
        spec = HfSpec(id=folder, task=task, dropout=0.0, audio_s=0.5)
        try:
            tiny_config(family, task).save_pretrained(folder)
            if (parameters := spec.count_parameters()) > MOST_PARAMETERS:
                return Outcome("no tiny config", f"{parameters:,} parameters")
        except (WorkloadError, ImportError) as error:
            return Outcome("refused", _first_line(error))
        except Exception as error:
            return Outcome("no tiny config", _first_line(error))
        case = plain_case(
            "model", None, device="cpu", workload="hf", workload_args={"family": "hf"}
        )
        # One image, as the reference counts the images of a batch as attending to each other.
        sizes = (1, LONGEST) if task == "image_text_to_text" else (2, SEQ_LEN)
        try:
            model = spec.build(BuildRequest(CPU, torch.float32, *sizes, 0))
            flops, notices = count_flops(
                replace(model, module=model.module.train()), case.replace(phase="train")
            )
            with blaming_inputs(model.architecture, None if flops else model.task):
                expected = reference(model)
        except WorkloadError as error:
            return Outcome("refused", _first_line(error))
        except Exception as error:
            return Outcome("fails", _first_line(error))
    if flops is None:
        return Outcome("null", notices[-1].text)
    off = (flops.of_phase("train") or 0) / expected - 1
    return Outcome("counted" if abs(off) <= TOLERANCE else "WRONG", f"{off:+.2%}")


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:300]


def families_of(task: str) -> list[str]:
    return list(getattr(modeling_auto, f"{mapping_name(task)}_NAMES"))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--tasks", nargs="+", choices=get_args(HfTask), default=get_args(HfTask)[:8]
    )
    parser.add_argument("--families", nargs="+")
    options, wrong = parser.parse_args(), 0
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    warnings.simplefilter("ignore")
    for task in options.tasks:
        totals = Counter[str]()
        for family in families_of(task):
            if options.families is None or family in options.families:
                with contextlib.redirect_stderr(sys.stderr if options.families else io.StringIO()):
                    outcome = try_family(family, task)
                totals[outcome.kind] += 1
                print(
                    f"  {task} {family}: {outcome.kind} {outcome.detail}",
                    flush=True,
                )
        print(f"{task} in Transformers {transformers.__version__}: {dict(totals)}")
        wrong += totals["WRONG"]
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main())
