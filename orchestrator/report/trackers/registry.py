"""The trackers, by their name in `export format=`, which is also that of their extra."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from . import to_mlflow, to_tensorboard, to_wandb
from .runs import TrackerExport


@dataclass(frozen=True)
class TrackerSpec:
    """`package` is what pip installs to get the module of the tracker's name."""

    package: str
    write: Callable[[TrackerExport, str], int]
    # The command that shows or uploads what was written to a target.
    how_to_open: Callable[[str], str]
    has_projects: bool = True
    takes_uri: bool = False


TRACKERS: Mapping[str, TrackerSpec] = {
    "tensorboard": TrackerSpec(
        "tensorboard", to_tensorboard.write, to_tensorboard.how_to_open, has_projects=False
    ),
    "mlflow": TrackerSpec("mlflow-skinny", to_mlflow.write, to_mlflow.how_to_open, takes_uri=True),
    "wandb": TrackerSpec("wandb", to_wandb.write, to_wandb.how_to_open),
}
