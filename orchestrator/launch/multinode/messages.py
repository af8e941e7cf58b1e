"""What the leader and its followers put into the store."""

from ...results.case import Record
from ...results.plan import CaseGroup
from ...results.records import Outcome
from ..blame import RankState
from ..placement import Member
from ..pool import SiteNeeds
from .identity import Identity

# The run's token, the number of processes that have come, and that it takes no more.
RUN, ARRIVALS, FULL = "run", "arrivals", "full"


class Introduction(Record, frozen=True):
    """`node` is None where host names decide the order."""

    node: int | None
    local: int
    identity: Identity
    sees_store_at: str | None


class Open(Record, frozen=True, tag=True):
    """Start the agent. The reply is a NodeFacts."""

    needs: SiteNeeds


class NodeFacts(Record, frozen=True):
    member: Member
    file_hashes: dict[str, str]


class Start(Record, frozen=True, tag=True):
    """Run torchrun, if you are among `busy`. Each of those has a WorkerJob under its own key."""

    busy: list[int]


class Assign(Record, frozen=True, tag=True):
    groups: list[CaseGroup]


class DumpStacks(Record, frozen=True, tag=True):
    pass


class ListCollectives(Record, frozen=True, tag=True):
    ask_workers: bool


class End(Record, frozen=True, tag=True):
    """End the workers. The reply is what torchrun has printed."""

    clean: bool


class Leave(Record, frozen=True, tag=True):
    """Without an outcome or a refusal, the leader has failed for this `cause`."""

    outcome: Outcome | None = None
    # The outcome's records as lines, so that the leader need not wait while they are decoded.
    lines: list[str] = []
    refusal: str | None = None
    cause: str = "it was interrupted."


Order = Open | Start | Assign | DumpStacks | ListCollectives | End | Leave


class NodeReport(Record, frozen=True):
    """The latest about a follower's workers."""

    states: list[RankState] = []
    launcher_failure: str | None = None
    log_chunks: int = 0
