"""Brings the processes of a run together at one store, whoever started them."""

import errno
import ipaddress
import json
import os
import socket
import time
from contextlib import closing, suppress
from dataclasses import dataclass
from datetime import timedelta

import psutil
import torch.distributed as dist

from ..errors import RequestError
from ..launch.place import Place
from ..launch.watch import START_UP_S
from ..slurm.inside import address_of

_TIMEOUT = timedelta(seconds=START_UP_S)
KNOCK_S = 2.0


@dataclass(frozen=True)
class Meeting:
    """`prefix` is this run's corner of the store at `host` and `port`. Number 0 leads."""

    store: dist.Store
    prefix: str
    host: str
    port: int
    number: int


def meet(place: Place) -> Meeting:
    if place.by == "torchrun":
        store, rank, _ = next(dist.rendezvous("env://", timeout=_TIMEOUT))
        # A script may run several cases, and torchrun keeps its store when it restarts one.
        prefix = f"orchestrator/{os.getenv('TORCHELASTIC_RESTART_COUNT')}"
        prefix += f"/{store.add(f'{prefix}/runs of {rank}', 1)}"
        return Meeting(
            store, prefix, os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), rank
        )
    host = place.host
    if place.by == "srun":
        host = "127.0.0.1" if place.one_node else address_of(host)
    door = None if place.known_to_follow else _open_door(place, host)
    if door is None:
        port = _knock(place, host)
        store = dist.TCPStore(host, port, timeout=_TIMEOUT)
        return Meeting(store, "orchestrator", host, port, store.add("arrivals", 1))
    with closing(door):
        listening = socket.create_server(
            (door.getsockname()[0], 0), family=door.family, backlog=4096
        )
        port, own = (
            listening.getsockname()[1],
            "::1" if door.family == socket.AF_INET6 else "127.0.0.1",
        )
        store = dist.TCPStore(
            host if is_loopback(host) else own,
            port,
            is_master=True,
            timeout=_TIMEOUT,
            wait_for_workers=False,
            master_listen_fd=listening.detach(),
        )
        _admit(place, door, store, port)
    return Meeting(store, "orchestrator", host, port, 0)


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


def _open_door(place: Place, host: str) -> socket.socket | None:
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


def _admit(place: Place, door: socket.socket, store: dist.Store, port: int) -> None:
    """Tells each caller whose door this is and where the store is, until all have come."""
    greeting = json.dumps({"orchestrator": place.token, "port": port}).encode()
    deadline = time.monotonic() + place.join_timeout_s
    door.settimeout(0.05)
    while (arrived := store.add("arrivals", 0) + 1) < place.size:
        if time.monotonic() > deadline:
            raise TimeoutError(
                f"Only {arrived} of {place.size} processes had joined at port "
                f"{door.getsockname()[1]} after {place.join_timeout_s:g} s."
            )
        with suppress(OSError), door.accept()[0] as caller:
            caller.sendall(greeting)


def _knock(place: Place, host: str) -> int:
    """The store's port. It only listens, as one of the ports may be another program's."""
    deadline, silent = time.monotonic() + place.join_timeout_s, set[int]()
    while time.monotonic() < deadline:
        for port in place.ports:
            try:
                with socket.create_connection((host, port), timeout=KNOCK_S) as door:
                    silent.add(port)
                    greeting = json.loads(door.makefile("rb").read(4096))
                token, store_port = greeting["orchestrator"], int(greeting["port"])
            except ConnectionRefusedError:
                # The leader takes the first free port, so it has not got to this one yet.
                if time.monotonic() < deadline - place.join_timeout_s + 10 * KNOCK_S:
                    break
                continue
            except (OSError, ValueError, LookupError, TypeError):
                continue
            if token == place.token:
                return store_port
            if place.by == "hand":
                raise RequestError(
                    f"{host}:{port} is the meeting place of run '{token}', and this is run "
                    f"'{place.token}'. Check launcher.rdzv_id and launcher.nodes, or the port."
                )
        time.sleep(0.2)
    other = " Another program has that port." if silent else ""
    raise TimeoutError(
        f"No leader answered at {host}:{place.ports[0]} in {place.join_timeout_s:g} s.{other}"
    )
