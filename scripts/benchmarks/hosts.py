"""Separate hosts on this machine, for the tests and the fault injection.

Each is a network namespace with its own name, /etc/hosts, working directory and temporary folder.
Their switch has a namespace too, so the machine's own network is neither changed nor reachable.
"""

import os
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from orchestrator.launch.lifetime import die_with_parent

_ENVIRON = os.environ | {"PATH": f"{os.getenv('PATH')}:/usr/sbin:/sbin"}
_NAMESPACES = ("--net", "--uts", "--mount")
TEMP_MIB = 64


def why_not() -> str | None:
    for program in ("ip", "unshare", "nsenter"):
        if shutil.which(program, path=_ENVIRON["PATH"]) is None:
            return f"separate hosts need {program}"
    command = [
        "unshare",
        *_NAMESPACES,
        "sh",
        "-c",
        "ip link add type bridge && ip link add type veth",
    ]
    done = subprocess.run(command, env=_ENVIRON, capture_output=True, text=True)
    return (
        f"no right to make network namespaces: {done.stderr.strip()}" if done.returncode else None
    )


@dataclass(frozen=True)
class Host:
    """`work` and `temp` are the same paths on every host. `files` is its `work`, from outside."""

    name: str
    pid: int
    work: Path
    temp: Path
    files: Path

    @property
    def enter(self) -> list[str]:
        """Before a command, this runs it on the host, as the same process."""
        enter = ["nsenter", f"--target={self.pid}", *_NAMESPACES]
        return [*enter, "env", f"--chdir={self.work}", f"TMPDIR={self.temp}"]

    def shell(self, script: str, *arguments: object) -> None:
        command = ["nsenter", f"--target={self.pid}", *_NAMESPACES, "sh", "-ec", script, "sh"]
        subprocess.run([*command, *map(str, arguments)], env=_ENVIRON, check=True)

    def knows(self, lines: Sequence[str]) -> None:
        """Replaces its /etc/hosts."""
        self.shell('printf "%s\\n" "$@" >/etc/hosts', "127.0.0.1 localhost", *lines)

    @contextmanager
    def full_disk(self) -> Iterator[None]:
        filler = Path(f"/proc/{self.pid}/root{self.temp}/filler")
        with suppress(OSError), filler.open("wb", buffering=0) as file:
            while file.write(bytes(2**20)):
                pass
        try:
            yield
        finally:
            filler.unlink()


@dataclass(frozen=True)
class Network:
    switch: Host
    hosts: list[Host]

    def link(self, host: Host, up: bool) -> None:
        """As a pulled cable: the host is not told."""
        self.switch.shell(f"ip link set {host.name} {'master bridge0' if up else 'nomaster'}")

    def limit(self, host: Host, mbit_per_s: int) -> None:
        """The speed of its link, in both directions."""
        shape = f"root tbf rate {mbit_per_s}mbit burst 64kb latency 200ms"
        self.switch.shell(f"tc qdisc replace dev {host.name} {shape}")
        host.shell(f"tc qdisc replace dev eth1 {shape}")


@contextmanager
def network(folder: Path, count: int) -> Iterator[Network]:
    """node1 is at 10.77.0.1, and so on. As on Debian, a host's own name is at 127.0.1.1."""
    names = [f"node{number}" for number in range(1, count + 1)]
    with ExitStack() as stack:
        switch, *hosts = (stack.enter_context(_host(folder, name)) for name in ["switch", *names])
        switch.shell("ip link add bridge0 type bridge; ip link set bridge0 up")
        for number, host in enumerate(hosts, 1):
            switch.shell(
                f"ip link add {host.name} type veth peer name eth1 netns {host.pid}\n"
                f"ip link set {host.name} master bridge0 up"
            )
            host.shell(f"ip address add 10.77.0.{number}/24 dev eth1; ip link set eth1 up")
            addresses = {name: f"10.77.0.{at}" for at, name in enumerate(names, 1)}
            host.knows(
                [f"{ip} {name}" for name, ip in (addresses | {host.name: "127.0.1.1"}).items()]
            )
        yield Network(switch, hosts)


@contextmanager
def _host(folder: Path, name: str) -> Iterator[Host]:
    work, temp, files, parent = folder / "work", folder / "temp", folder / name, os.getpid()
    for path in (work, temp, files):
        path.mkdir(exist_ok=True)
    (table := folder / f"{name}.hosts").touch()
    with subprocess.Popen(
        ["unshare", *_NAMESPACES, "sh", "-c", "echo; exec cat"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        preexec_fn=lambda: die_with_parent(parent),
    ) as holder:
        assert holder.stdout is not None
        if not holder.stdout.readline():
            raise OSError(f"The namespaces of {name} could not be made.")
        host = Host(name, holder.pid, work, temp, files)
        try:
            host.shell(
                f'hostname {name}; ip link set lo up; mount --bind "$1" /etc/hosts\n'
                f'mount --bind "$2" "$3"; mount -t tmpfs -o size={TEMP_MIB}m none "$4"',
                *(table, files, work, temp),
            )
            yield host
        finally:
            holder.kill()
