"""A follower's side: it starts and ends its workers as told, and passes on what they show."""

import itertools
import os
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, assert_never

from ...settings.env import recorded_variables
from .. import torchrun
from ..monitor import POLL_S
from ..placement import Member
from ..pool import SiteNeeds, WorkerGroup
from ..protocol import WorkerJob
from ..shortfalls import granted
from ..torchrun import LocalSite
from .identity import file_hashes
from .messages import (
    Assign,
    DumpStacks,
    End,
    Leave,
    ListCollectives,
    NodeFacts,
    NodeReport,
    Open,
    Order,
    Start,
)
from .store import Mailbox


def node_facts(site: LocalSite, needs: SiteNeeds) -> NodeFacts:
    cpus, variables = tuple(sorted(os.sched_getaffinity(0))), recorded_variables(os.environ)
    member = Member(0, site.allocation.machine, cpus, variables, granted(os.environ))
    return NodeFacts(member, file_hashes(needs))


class Follower:
    """It writes nothing outside its scratch folder, so the nodes need no shared file system."""

    _site: LocalSite

    def __init__(self, mailbox: Mailbox, number: int) -> None:
        self._mailbox, self._number = mailbox, number
        self._workers: WorkerGroup | None = None
        self._last, self._log_sent = NodeReport(), 0

    def follow(self) -> Leave:
        with ExitStack() as self._stack:
            for count in itertools.count(1):
                while not self._mailbox.has(f"order {count}"):
                    self._report()
                    time.sleep(POLL_S)
                order = self._mailbox.get(f"order {count}", Order)
                if isinstance(order, Leave):
                    break
                if (reply := self._obey(order)) is not None:
                    self._mailbox.put(f"reply {count} {self._number}", reply)
        return order

    def _obey(self, order: Open | Start | Assign | DumpStacks | ListCollectives | End) -> Any:
        """None where no reply is due."""
        if isinstance(order, Open):
            self._site = self._stack.enter_context(torchrun.started(order.needs))
            return node_facts(self._site, order.needs)
        if isinstance(order, Start):
            if self._number not in order.busy:
                return None
            self._workers = self._site.launch(self._mailbox.get(f"job {self._number}", WorkerJob))
            self._report()
            return True
        if (workers := self._workers) is None:
            return None
        if isinstance(order, Assign):
            return workers.send(order.groups)
        if isinstance(order, DumpStacks):
            return list(workers.stacks().items())
        if isinstance(order, ListCollectives):
            return list(workers.collectives(order.ask_workers).items())
        if isinstance(order, End):
            workers.end(order.clean)
            self._publish(self._last, workers.take_logs())
            self._workers, text = None, self._site.own_log()[self._log_sent :]
            self._log_sent += len(text)
            return text.decode(errors="replace")
        assert_never(order)

    def _report(self) -> None:
        if self._workers is not None:
            failure = self._workers.launcher_failure()
            report = self._last.replace(launcher_failure=failure, states=self._workers.poll())
            self._publish(report, self._workers.take_logs())

    def _publish(self, report: NodeReport, logs: dict[int, bytes]) -> None:
        if logs:
            chunk = {rank: text.decode("latin-1") for rank, text in logs.items()}
            self._mailbox.put(f"logs {self._number} {report.log_chunks}", chunk)
            report = report.replace(log_chunks=report.log_chunks + 1)
        if report != self._last:
            self._mailbox.put(f"report {self._number}", report)
            self._last = report


@contextmanager
def beating(mailbox: Mailbox, number: int) -> Iterator[None]:
    """Shows every second that this process lives, and at the end why it has left."""
    leaving, reason = threading.Event(), "was stopped"

    def beat() -> None:
        with suppress(ConnectionError):
            for count in itertools.count(1):
                if leaving.wait(1.0):
                    break
                mailbox.put(f"beat {number}", count)
            mailbox.put(f"beat {number}", reason)

    thread = threading.Thread(target=beat, daemon=True)
    thread.start()
    try:
        yield
    except Exception as error:
        reason = f"failed: {str(error).rstrip('.')}"
        raise
    finally:
        leaving.set()
        thread.join(5.0)
