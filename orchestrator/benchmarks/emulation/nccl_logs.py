"""Reads the output of nccl-tests, with whatever a launcher and NCCL's own log have put into it."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from ...errors import RequestError

KINDS = {
    "allreduce": "all_reduce", "allgather": "all_gather", "reducescatter": "reduce_scatter",
    "alltoall": "all_to_all", "sendrecv": "send_recv", "broadcast": "broadcast",
    "reduce": "reduce", "gather": "gather", "scatter": "scatter", "hypercube": "hypercube",
}  # fmt: skip
# Colours, a time stamp, and the labels of srun, mpirun and pdsh.
_PREFIX = re.compile(
    r"\x1b\[[\d;]*m|^\[?\d{4}-\d\d-\d\d[T ][\d:.,]+Z?\]? ?|^ {0,6}\d+: ?|^\[\d+,\d+\]<std\w+>:",
    re.MULTILINE,
)
# It may land in the middle of a row, which then goes on in the next line.
_NCCL_LINE = re.compile(r"[^\s:]{1,255}:\d+:\d+ \[\d+\] [^\n]{0,200}?NCCL (INFO|WARN)[^\n]*\n")
_PROGRAM = re.compile(r"\b([a-z]+(?:_[a-z]+)?)_perf")
_RANK = re.compile(r"#\s+Rank\s+(\d+)\s.*?\bon\s+(\S+)\s+device\s+\d+\s+\[\S+\]\s*(.*)")
_ROW = re.compile(r"\s*(\d{1,15})\s+\d+\s+[a-z]\w*\s+(.*)")
_NUMBER = re.compile(r"\d{1,15}(\.\d+)?")


@dataclass
class Table:
    """One run of one test. `ms` has the out-of-place time for each size."""

    kind: str | None
    hosts: dict[str, str] = field(default_factory=dict)
    gpu: str | None = None
    ms: dict[int, float] = field(default_factory=dict)
    # Of the fastest row: the bus bandwidth over that of the algorithm.
    bus_factor: float = 0.0
    fastest: float = 0.0
    reduces: bool = False

    def shape(self, name: str, per_node: int) -> tuple[str, int, int]:
        """Its kind, ranks and nodes. An excerpt without a heading tells them by its bandwidths."""
        kind = self.kind or _kind_in(name)
        if kind is None and self.reduces and abs(self.bus_factor - 1) > 0.005:
            kind = "all_reduce" if self.bus_factor > 1 else "reduce_scatter"
        if kind is None:
            raise RequestError(
                f"{name} does not say which collective it measured. Put its name, such as "
                "all_gather, into the file's name."
            )
        if self.hosts:
            return kind, len(self.hosts), len(set(self.hosts.values()))
        left = 1 - self.bus_factor / (2 if kind == "all_reduce" else 1)
        # Bandwidths have two decimals.
        if left <= 0 or 0.01 / (self.fastest or math.inf) > left**2 or not self.fastest:
            raise RequestError(f"{name} lacks the lines `# Rank`, which say where the test ran.")
        return kind, round(1 / left), math.ceil(round(1 / left) / per_node)


def tables_in(text: str) -> Iterator[Table]:
    table = Table(None)
    for line in _NCCL_LINE.sub("", _PREFIX.sub("", text)).splitlines():
        program, rank, row = _PROGRAM.search(line), _RANK.search(line), _ROW.match(line)
        kind = program and KINDS.get(program[1].replace("_", ""))
        if table.ms and (kind or rank or "nThread" in line) and "concluded" not in line:
            yield table
            table = Table(None)
        if kind and "concluded" not in line:
            table.kind = kind
        elif "nThread" in line:
            # The test before it may have failed before its first row.
            table.hosts.clear()
        # Under NCCL_TESTS_SPLIT, several groups run side by side.
        elif rank and not re.search(r"Group +[1-9]", line):
            table.hosts[rank[1]], table.gpu = rank[2], rank[3].strip() or None
        elif row:
            _add_row(table, int(row[1]), row[2].split())
    if table.ms:
        yield table


def _add_row(table: Table, size: int, words: list[str]) -> None:
    """The columns before the time vary with the version, and the time agrees with the bandwidth."""
    for at in range(min(3, len(words) - 2)):
        if not all(map(_NUMBER.fullmatch, words[at : at + 3])):
            continue
        us, algorithm, bus = map(float, words[at : at + 3])
        if size and us and math.isclose(size / us / 1e3, algorithm, rel_tol=0.02, abs_tol=0.01):
            table.ms[size] = us / 1e3
            table.reduces = words[0] in ("sum", "prod", "min", "max", "avg")
            if algorithm > table.fastest:
                table.fastest, table.bus_factor = algorithm, bus / algorithm
            return


def _kind_in(name: str) -> str | None:
    letters = re.sub("[^a-z]", "", name.rpartition("/")[2].lower())
    return next((kind for word, kind in KINDS.items() if word in letters), None)
