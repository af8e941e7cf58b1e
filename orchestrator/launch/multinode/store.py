"""The c10d store at the rendezvous endpoint. torchrun meets there, and so do our own messages."""

import errno
import json
import os
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar
from unittest import mock

import msgspec

from ...errors import RequestError
from ...results.files import to_json
from ..addresses import family_of, is_loopback, resolved
from ..context import LaunchContext
from ..monitor import START_UP_S
from ..pieces import from_pieces, in_pieces

# torch prints C++ stack frames for every lost connection. We report those ourselves.
with mock.patch.dict(os.environ, {"TORCH_CPP_LOG_LEVEL": "FATAL"} | dict(os.environ)):
    import torch.distributed as dist

T = TypeVar("T")
# A node that has been silent for this long is lost.
LOST_S = 30.0
CONNECT_S = 2.0
_TIMEOUT = timedelta(seconds=START_UP_S)
_PREFIX = "orchestrator"


def in_background(function: Callable[[], T]) -> Future[T]:
    """A call to a store that is cut off blocks until TCP gives up, and no signal interrupts it."""
    future = Future[T]()
    threading.Thread(target=_settle, args=(future, function), daemon=True).start()
    return future


def _settle(future: Future[T], function: Callable[[], T]) -> None:
    try:
        future.set_result(function())
    except Exception as error:
        future.set_exception(error.with_traceback(None))


def _run_each(calls: SimpleQueue[Callable[[], None] | None]) -> None:
    while call := calls.get():
        call()
        # It would keep the store, and so its port, open.
        del call


@dataclass
class Mailbox:
    """One run's keys in the store. Every method raises ConnectionError once the store is lost."""

    store: dist.Store | None
    host: str
    port: int
    prefix: str = _PREFIX
    _lost: str = "The connection is closed."
    _calls: SimpleQueue[Callable[[], None] | None] = field(default_factory=SimpleQueue)

    def __post_init__(self) -> None:
        assert self.store is not None
        self.store = dist.PrefixStore(self.prefix, self.store)
        threading.Thread(target=_run_each, args=(self._calls,), daemon=True).start()

    def put(self, key: str, value: Any) -> None:
        for name, piece in in_pieces(key, to_json(value).encode()):
            self._call("set", name, piece)

    def has(self, *keys: str) -> bool:
        return self._call("check", list(keys))

    def get(self, key: str, shape: Any) -> Any:
        return self.get_all([key], shape)[0]

    def get_all(self, keys: list[str], shape: Any) -> list[Any]:
        """Only for keys that are known to exist."""
        values = []
        for key, first in zip(keys, self._call("multi_get", keys) if keys else (), strict=True):
            values.append(json.loads(from_pieces(key, first, partial(self._call, "get"))))
        return msgspec.convert(values, list[shape])

    def take_all(self, keys: list[str], shape: Any) -> list[Any]:
        values = self.get_all(keys, shape)
        for key in keys:
            self._call("delete_key", key)
        return values

    def add(self, key: str, amount: int) -> int:
        return self._call("add", key, amount)

    def close(self) -> None:
        """In the process that hosts the store, this frees its port."""
        self.store = None
        self._calls.put(None)

    def _call(self, method: str, *arguments: Any) -> Any:
        if self.store is not None:
            future = Future[Any]()
            self._calls.put(
                partial(_settle, future, partial(getattr(self.store, method), *arguments))
            )
            # Second by second, so that the time in which this process was suspended is left out.
            answered = any(wait([future], 1.0).done for _ in range(round(LOST_S)))
            if answered and future.exception() is None:
                return future.result()
            how = "has stopped" if answered else f"has been silent for {LOST_S:g} s"
            self.store, self._lost = None, f"The leading node, {self.host}, {how}."
        raise ConnectionError(self._lost)


def torchruns_store() -> Mailbox:
    """That of the user's own torchrun."""
    store, rank, _ = in_background(
        lambda: next(dist.rendezvous("env://", timeout=_TIMEOUT))
    ).result()
    # A script may start several runs, and torchrun keeps its store when it restarts one.
    prefix = f"{_PREFIX}-{os.getenv('TORCHELASTIC_RESTART_COUNT')}"
    prefix += f"-{store.add(f'{prefix}/runs of {rank}', 1)}"
    return Mailbox(store, os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), prefix)


def host_store(place: LaunchContext, host: str) -> Mailbox | None:
    """Started by hand, the process that gets the endpoint's address and port is the leader."""
    address = resolved(host)
    if address is None and place.by == "hand":
        raise RequestError(f"The host {host} of launcher.rdzv_endpoint is unknown on this node.")
    address = address or "0.0.0.0"
    family = family_of(address)
    for port in place.ports:
        try:
            if place.by == "hand":
                socket.create_server((address, 0), family=family).close()
            bound = address if is_loopback(host) else ""
            listener = socket.create_server((bound, port), family=family, backlog=4096)
        except OSError as error:
            if error.errno not in (errno.EADDRINUSE, errno.EADDRNOTAVAIL):
                raise RequestError(f"Cannot listen on port {port}: {error.strerror}.") from None
            continue
        store = dist.TCPStore(
            bound or ("::1" if family == socket.AF_INET6 else "127.0.0.1"),
            port,
            is_master=True,
            timeout=_TIMEOUT,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )
        return Mailbox(store, host, port)
    if place.by == "srun":
        raise RequestError(f"Cannot listen on any of the ports {place.ports} of {host}.")
    return None


def connect(host: str, port: int) -> Mailbox | None:
    """None if no store is there. It never returns if another program has the port and is silent."""
    with suppress(OSError, RuntimeError):
        # torch would keep trying by itself, with ever longer pauses.
        with socket.create_connection((host, port), timeout=CONNECT_S) as probe:
            address = probe.getpeername()[0]
        store = dist.TCPStore(address, port, timeout=timedelta(seconds=LOST_S))
        store.set_timeout(_TIMEOUT)
        return Mailbox(store, host, port)
    time.sleep(0.2)
    return None
