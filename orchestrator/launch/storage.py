"""Finds folders on this node. Locks and mapped files misbehave on network file systems."""

import os
import tempfile
from pathlib import Path

import psutil

from ..workloads.userfiles import user_path

NETWORK_FILE_SYSTEMS = (
    "nfs", "nfs4", "cifs", "smb3", "lustre", "gpfs", "beegfs", "ceph", "panfs", "wekafs", "afs",
    "fuse.sshfs", "fuse.glusterfs", "fuse.ceph-fuse", "fuse.juicefs", "fuse.gcsfuse", "fuse.s3fs",
)  # fmt: skip


def is_local(path: Path) -> bool:
    resolved = user_path(path).resolve()
    mounts = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    holder = next((folder for folder in (resolved, *resolved.parents) if folder in mounts), None)
    return holder is None or mounts[holder] not in NETWORK_FILE_SYSTEMS


def local_temp() -> Path:
    """The usual temporary folder, unless it is on the network and a local one can be had."""
    candidates = [Path(name) for name in (tempfile.gettempdir(), "/tmp", "/var/tmp", "/dev/shm")]
    usable = (path for path in candidates if os.access(path, os.W_OK) and is_local(path))
    return next(usable, candidates[0])
