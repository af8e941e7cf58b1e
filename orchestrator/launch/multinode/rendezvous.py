"""Brings the processes of a run together at one TCP store, and passes messages through it."""

import errno
import ipaddress
import json
import os
import socket
import time
import zlib
from contextlib import closing, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import psutil
import torch.distributed as dist

from ...errors import RequestError
from ...results.files import to_json
from ..context import LaunchContext, address_of
from ..monitor import START_UP_S

_TIMEOUT = timedelta(seconds=START_UP_S)
CONNECT_S = 2.0


@dataclass(frozen=True)
class Rendezvous:
    """`prefix` is this run's namespace in the store at `host` and `port`. Number 0 leads."""

    store: dist.Store
    prefix: str
    host: str
    port: int
    number: int


def join_run(place: LaunchContext) -> Rendezvous:
    if place.by == "torchrun":
        store, rank, _ = next(dist.rendezvous("env://", timeout=_TIMEOUT))
        # A script may run several cases, and torchrun keeps its store when it restarts one.
        prefix = f"orchestrator/{os.getenv('TORCHELASTIC_RESTART_COUNT')}"
        prefix += f"/{store.add(f'{prefix}/runs of {rank}', 1)}"
        host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        return Rendezvous(store, prefix, host, port, rank)
    host = place.host
    if place.by == "srun":
        host = "127.0.0.1" if place.one_node else address_of(host)
    listener = None if place.known_to_follow else _listen(place, host)
    if listener is None:
        port = _ask_for_port(place, host)
        store = dist.TCPStore(host, port, timeout=_TIMEOUT)
        return Rendezvous(store, "orchestrator", host, port, store.add("arrivals", 1))
    with closing(listener):
        address, family = listener.getsockname()[0], listener.family
        listening = socket.create_server((address, 0), family=family, backlog=4096)
        port, own = listening.getsockname()[1], "::1" if family == socket.AF_INET6 else "127.0.0.1"
        store = dist.TCPStore(
            host if is_loopback(host) else own,
            port,
            is_master=True,
            timeout=_TIMEOUT,
            wait_for_workers=False,
            master_listen_fd=listening.detach(),
        )
        _serve_port(place, listener, store, port)
    return Rendezvous(store, "orchestrator", host, port, 0)


def resolved(host: str) -> str | None:
    with suppress(OSError):
        # IPv4 first, as on the nodes that have no IPv6.
        return str(min(socket.getaddrinfo(host, None), key=lambda entry: entry[0])[4][0])
    return None


def is_loopback(host: str) -> bool:
    """By its very text. A node's own name often resolves to loopback, there and nowhere else."""
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def interface_towards(address: str) -> str | None:
    """The network interface by which this node reaches `address`. No packet is sent."""
    with suppress(OSError), socket.socket(_family(address), socket.SOCK_DGRAM) as probe:
        probe.connect((address, 1))
        own = probe.getsockname()[0]
        for name, entries in psutil.net_if_addrs().items():
            if any(entry.address.split("%")[0] == own for entry in entries):
                return name
    return None


def _family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def _listen(place: LaunchContext, host: str) -> socket.socket | None:
    """The leader's listening socket. Started by hand, whoever gets it is the leader."""
    address = resolved(host)
    if address is None and place.by == "hand":
        raise RequestError(f"The host {host} of launcher.rdzv_endpoint is unknown on this node.")
    address = address or "0.0.0.0"
    for port in place.ports:
        try:
            if place.by == "hand":
                socket.create_server((address, 0), family=_family(address)).close()
            bound = address if is_loopback(host) else ""
            return socket.create_server((bound, port), family=_family(address), backlog=4096)
        except OSError as error:
            if error.errno not in (errno.EADDRINUSE, errno.EADDRNOTAVAIL):
                raise RequestError(f"Cannot listen on port {port}: {error.strerror}.") from None
    if place.by == "srun":
        raise RequestError(f"Cannot listen on any of the ports {place.ports} of {host}.")
    return None


def _serve_port(
    place: LaunchContext, listener: socket.socket, store: dist.Store, port: int
) -> None:
    """Serves the run's token and the store's port until all processes have joined."""
    greeting = json.dumps({"orchestrator": place.token, "port": port}).encode()
    deadline = time.monotonic() + place.join_timeout_s
    listener.settimeout(0.05)
    while (arrived := store.add("arrivals", 0) + 1) < place.size:
        if time.monotonic() > deadline:
            raise TimeoutError(
                f"Only {arrived} of {place.size} processes had joined at port "
                f"{listener.getsockname()[1]} after {place.join_timeout_s:g} s."
            )
        with suppress(OSError), listener.accept()[0] as caller:
            caller.sendall(greeting)


def _ask_for_port(place: LaunchContext, host: str) -> int:
    """The store's port. It only listens, as one of the ports may be another program's."""
    deadline, silent = time.monotonic() + place.join_timeout_s, set[int]()
    while time.monotonic() < deadline:
        for port in place.ports:
            try:
                with socket.create_connection((host, port), timeout=CONNECT_S) as listener:
                    silent.add(port)
                    greeting = json.loads(listener.makefile("rb").read(4096))
                token, store_port = greeting["orchestrator"], int(greeting["port"])
            except ConnectionRefusedError:
                # The leader takes the first free port, so it has not got to this one yet.
                if time.monotonic() < deadline - place.join_timeout_s + 10 * CONNECT_S:
                    break
                continue
            except (OSError, ValueError, LookupError, TypeError):
                continue
            if token == place.token:
                return store_port
            if place.by == "hand":
                raise RequestError(
                    f"{host}:{port} is the endpoint of run '{token}', and this is run "
                    f"'{place.token}'. Check launcher.rdzv_id and launcher.nodes, or the port."
                )
        time.sleep(0.2)
    other = " Another program has that port." if silent else ""
    raise TimeoutError(
        f"No leader answered at {host}:{place.ports[0]} in {place.join_timeout_s:g} s.{other}"
    )


# The store refuses values above 8 MiB.
PIECE_BYTES = 2**22


class Mailbox:
    def __init__(self, rendezvous: Rendezvous) -> None:
        self._store = dist.PrefixStore(rendezvous.prefix, rendezvous.store)

    def put(self, key: str, value: Any) -> None:
        """The first byte counts the pieces that follow the first, which is set last."""
        data = zlib.compress(to_json(value).encode(), 1)
        first, *rest = (data[at : at + PIECE_BYTES] for at in range(0, len(data), PIECE_BYTES))
        for number, piece in enumerate(rest):
            self._store.set(f"{key}/{number}", piece)  # type: ignore[arg-type]
        self._store.set(key, bytes([len(rest)]) + first)  # type: ignore[arg-type]

    def has(self, *keys: str) -> bool:
        return self._store.check(list(keys))

    def get(self, key: str) -> Any:
        """Waits for it."""
        return self.get_all([key])[0]

    def get_all(self, keys: list[str]) -> list[Any]:
        values = []
        for key, first in zip(keys, self._store.multi_get(keys) if keys else (), strict=True):
            rest = (self._store.get(f"{key}/{number}") for number in range(first[0]))
            values.append(json.loads(zlib.decompress(b"".join([first[1:], *rest]))))
        return values

    def take(self, key: str) -> Any:
        value = self.get(key)
        self._store.delete_key(key)
        return value
