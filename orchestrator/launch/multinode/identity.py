"""Checks that all nodes run the same request, code, versions and user files."""

import hashlib
import os
import socket
from collections.abc import Iterator, Mapping, Sequence
from contextlib import chdir
from dataclasses import dataclass
from pathlib import Path

from ... import __version__
from ...display.text import abridged
from ...results.machine import Machine
from ...results.stats import grouped
from ...settings.user_code import with_local_imports
from ...workloads.userfiles import user_path
from ..environment import package_fingerprint
from ..pool import SiteNeeds

_MOST_NAMED = 4


@dataclass(frozen=True)
class Identity:
    """`settings` has the values of each key of the request. A node that resumes has none."""

    host: str
    settings: dict[str, str]
    version: str
    code: str

    @classmethod
    def of(cls, settings: Mapping[str, str]) -> "Identity":
        return cls(socket.gethostname(), dict(settings), __version__, package_fingerprint())

    def differences(self, leader: "Identity") -> Iterator[str]:
        if self.version != leader.version:
            yield f"has orchestrator {self.version}, not {leader.version}"
        elif self.code != leader.code:
            yield "has different source files of orchestrator"
        if bool(self.settings) != bool(leader.settings):
            yield "starts a new run" if self.settings else "resumes a run"
            return
        for key in leader.settings | self.settings:
            own, due = (side.settings.get(key, "unset") for side in (self, leader))
            if own != due:
                yield f"has {key}={own}, not {due}"


def version_differences(own: Machine, leader: Machine) -> Iterator[str]:
    """What one of the two lacks is not compared, as the run may not need it."""
    for name, version in own.versions.items():
        if version and (due := leader.versions.get(name)) and version != due:
            yield f"has {name} {version}, not {due}"


def file_hashes(needs: SiteNeeds) -> dict[str, str]:
    """Of the user's files as this node's workers will find them, and of their local imports."""
    hashes = {}
    with chdir(needs.home if Path(needs.home).is_dir() else "."):
        for typed in needs.files:
            folder = user_path(typed).absolute().parent
            for file in with_local_imports(user_path(typed)):
                # As the user would type it, since home and working directory differ among nodes.
                beside = file.is_relative_to(folder)
                name = (
                    Path(typed).parent / file.relative_to(folder)
                    if beside
                    else os.path.relpath(file)
                )
                hashes[str(name)] = hashlib.sha256(file.read_bytes()).hexdigest()
    return hashes


def file_differences(own: Mapping[str, str], leader: Mapping[str, str]) -> Iterator[str]:
    for file in sorted({*own, *leader}):
        if file not in own:
            yield f"lacks {file}"
        elif own[file] != leader.get(file):
            yield f"has a different {file}" if file in leader else f"also imports {file}"


def refusal_of(leader: str, found: Sequence[tuple[str, Sequence[str]]]) -> str | None:
    """`found` has each follower's host and differences."""
    alike = grouped((f for f in found if f[1]), lambda own: abridged(own[1], _MOST_NAMED, "; "))
    told = [
        f"{abridged(list(dict.fromkeys(host for host, _ in hosts)), _MOST_NAMED)} {text}"
        for text, hosts in alike.items()
    ]
    if not told:
        return None
    return (
        f"Not all nodes match the leading node, {leader}: {abridged(told, _MOST_NAMED, '. ')}. "
        "Run the same command with the same code on every node."
    )
