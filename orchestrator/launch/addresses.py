"""How this node sees another: its address, and the network interface that leads there."""

import ipaddress
import socket
from contextlib import suppress

import psutil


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
    """No packet is sent."""
    with suppress(OSError), socket.socket(family_of(address), socket.SOCK_DGRAM) as probe:
        probe.connect((address, 1))
        own = probe.getsockname()[0]
        for name, entries in psutil.net_if_addrs().items():
            if any(entry.address.split("%")[0] == own for entry in entries):
                return name
    return None


def family_of(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET
