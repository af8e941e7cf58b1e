"""The description of one measurement, and its id."""

import hashlib
import json
from typing import Annotated, Any, Self

from msgspec import Meta, Struct, structs

# These ask for more to be found out about a measurement. They do not make it another one.
EXTRAS = ("checked", "breakdown", "profiled", "graph_options")


class Record(Struct, frozen=True, forbid_unknown_fields=True):
    """The base of everything that is stored, or sent between processes."""

    def replace(self, **changes: Any) -> Self:
        return structs.replace(self, **changes)


class Case(Record, frozen=True, kw_only=True):
    """One measurement with nothing left on `auto`. A setting that has no effect on it is None."""

    workload: str
    workload_args: dict[str, Any]
    strategy: str
    strategy_args: dict[str, Any] = {}
    executor: str
    executor_args: dict[str, Any] = {}
    variant: str | None = None
    phase: str
    device: str
    world_size: Annotated[int, Meta(ge=1, le=2**31)]
    precision: str
    dtype: str
    shape: tuple[int, ...] | None
    batch_size: int | None = None
    seq_len: int | None = None
    grad_accum: int = 1
    global_batch_size: int | None = None
    checkpointing: str | None = None
    optimizer: str | None = None
    optimizer_impl: str | None = None
    lr: float | None = None
    grad_clip: float | None = None
    # An operator's counts are None where the sampling decides them.
    warmup: int | None
    steps: int | None
    seed: int
    timer: dict[str, Any] | None = None
    env: dict[str, str] | None = None
    fp8_recipe: str | None = None
    fp8_all_gather: bool | None = None
    checkpoint_every: int | None = None
    optimizer_args: dict[str, Any] | None = None
    new_tokens: int | None = None
    duration_s: float | None = None
    # The option that chose the model, such as hf, where `workload` is the model's own name.
    option: str | None = None
    # If one device emulates the job: its `ranks_per_node`, and the `network` of its forecast.
    emulation: dict[str, Any] | None = None
    checked: bool | None = None
    breakdown: bool | None = None
    profiled: bool | None = None
    graph_options: dict[str, Any] | None = None
    # The name of its BenchmarkKind. `decode.migrate` fills it in for a record that lacks it.
    kind: str = ""

    @property
    def processes(self) -> int:
        """The ranks that really run."""
        return 1 if self.emulation else self.world_size

    @property
    def file(self) -> str | None:
        """FILE.py:FUNCTION, if the workload is the user's own."""
        return self.workload_args["path"] if self.workload_args["family"] == "file" else None

    @property
    def is_own_model(self) -> bool:
        return self.workload_args["family"] in ("file", "target")

    @property
    def chosen(self) -> str:
        """The workload as the user chose it."""
        return self.option or self.workload

    @property
    def id(self) -> str:
        """A hash of the settings. None is left out, so a new optional setting changes no id."""
        left_out = dict.fromkeys((*EXTRAS, "kind", "option"))
        return digest(_without_none(structs.asdict(self) | left_out | {"workload": self.chosen}))


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def _without_none(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_none(item) for key, item in value.items() if item is not None}
    return value
