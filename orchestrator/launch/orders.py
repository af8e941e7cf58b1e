"""A worker's side of the talk with its supervisor."""

import itertools
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ..records.files import read_json, to_json
from ..records.group import Group
from .beacon import Beacon, Stage
from .scratch import Job, Scratch

POLL_S = 0.01


@dataclass(frozen=True)
class Desk:
    scratch: Scratch
    job: Job
    beacon: Beacon

    def orders(self) -> Iterator[list[Group]]:
        """An order counts as done when the next one is asked for."""
        for number in itertools.count(1):
            while (data := read_json(self.scratch.order(number))) is None:
                time.sleep(POLL_S)
            if not data:
                return
            self.beacon.enter(Stage.START_UP)
            yield list(map(Group.from_json, data))
            # A reader must never see DONE beside the number of a step.
            self.beacon.enter(Stage.GATHERING)
            self.beacon.enter(Stage.DONE, number)

    def report(self, **message: Any) -> None:
        with self.scratch.stream.open("a", encoding="utf-8") as stream:
            stream.write(to_json(message) + "\n")
