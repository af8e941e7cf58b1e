"""What a run tells while it goes on."""

from collections.abc import Sequence

from ..records.journal import Record
from ..records.point import Task
from .state import RankState


class Listener:
    """Ignores everything. A subclass shows it."""

    def planned(self, tasks: Sequence[Task], done: int) -> None:
        """These are still to run, in this order. A search never says this."""

    def moved(self, task: Task, states: Sequence[RankState]) -> None:
        """Called several times a second."""

    def finished(self, task: Task, statuses: Sequence[str]) -> None:
        pass

    def show(self, stage: str, step: int = 0, total: int = 0) -> None:
        pass

    def say(self, text: str) -> None:
        pass

    def warn(self, text: str) -> None:
        pass

    def rescue(self, records: Sequence[Record]) -> None:
        """The run is cut short, and these could not be written."""
