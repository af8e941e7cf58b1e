"""The arguments of a collective benchmark. Importable without torch."""

from dataclasses import dataclass
from typing import Literal

from ..base import REQUIRED, setting

Kind = Literal[
    "all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "send_recv", "matmul",
    "copy",
]  # fmt: skip
# Every rank runs these at the same time, and on its own.
DEVICE_TESTS = ("matmul", "copy")


@dataclass(frozen=True, kw_only=True)
class CollectiveSpec:
    family: Literal["collective"] = setting("collective", "The kind of workload.")
    name: str | None = setting(None, "The name in results; by default that of the config file.")
    kind: Kind = setting(REQUIRED, "The collective, or the test of each device.")
    span: Literal["world", "node", "across", "pairs"] = setting(
        "world",
        "The process groups: all ranks; the ranks of each node; or the same local rank across "
        "nodes. All groups run at once. pairs: of GPUs and of nodes, in parallel rounds.",
    )
    rounds: int | None = setting(
        None, "Under span=pairs: the partners that each one meets. null: all.", minimum=1
    )
