"""A real Slurm of two nodes on this machine, with its own ports, key and config folder.

As at many sites, it binds CPUs, gives little memory by default, and has salloc start a step. Each
node has two GPUs, which are links to harmless devices.
"""

import getpass
import os
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

from orchestrator.launch.lifetime import die_with_parent, kill_descendants

from ..product import ROOT, wait_until

FETCHED = ROOT / ".slurm"
USR = FETCHED / "root/usr"
CONFIG = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmUser={user}
SlurmdUser={user}
PluginDir={plugins}
PlugStackConfig={folder}/plugstack.conf
AuthType=auth/munge
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd-%n.log
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/affinity
TaskPluginParam=autobind=threads
LaunchParameters=use_interactive_step
GresTypes=gpu
DefMemPerNode=500
SlurmdParameters=config_overrides
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
SchedulerParameters=batch_sched_delay=0,sched_interval=1,sched_min_interval=0,bf_interval=1
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
ReturnToService=2
KillWait=10
NodeName=DEFAULT Sockets=1 CoresPerSocket=2 ThreadsPerCore=1 RealMemory=4000 Gres=gpu:2
NodeName=n1 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[1]}
NodeName=n2 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[2]}
PartitionName=usual Nodes=n[1-2] Default=YES PriorityTier=1
PartitionName=urgent Nodes=n[1-2] PriorityTier=2 PreemptMode=OFF
"""


def why_not():
    if (USR / "bin/sbatch").exists():
        return None
    said = FETCHED / "why-not"
    cause = said.read_text().strip().split("\n")[-1] if said.exists() else "run scripts/test"
    return f"Slurm is not in {FETCHED.name}: {cause}"


def free_ports(count):
    with ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [each.getsockname()[1] for each in sockets]


class Cluster:
    def __init__(self, folder):
        (plugins,) = USR.glob("lib/*/slurm-wlm")
        self.folder, self.plugins = folder, plugins
        libraries = filter(None, [plugins.parent, plugins, os.getenv("LD_LIBRARY_PATH")])
        self.variables = {
            "SLURM_CONF": str(folder / "slurm.conf"),
            "PATH": f"{USR / 'bin'}:{os.environ['PATH']}",
            "LD_LIBRARY_PATH": ":".join(map(str, libraries)),
        }

    def call(self, *command, environ=None, check=True, **options):
        environ = (environ or os.environ) | self.variables
        done = subprocess.run(
            list(map(str, command)),
            env=environ,
            capture_output=True,
            text=True,
            timeout=300,
            **options,
        )
        assert not (check and done.returncode), done.stdout + done.stderr
        return done.stdout.strip()

    def queue(self):
        return self.call("squeue", "--noheader", "--array", "--format=%T").split()

    def drain(self):
        wait_until(lambda: not self.queue(), seconds=300)

    def cancel_all(self):
        for job in set(self.call("squeue", "--noheader", "--format=%F").split()):
            self.call("scancel", job, check=False)
        self.drain()


@contextmanager
def running(folder: Path):
    cluster, daemons, parent = Cluster(folder), [], os.getpid()
    text = CONFIG.format(
        host=socket.gethostname().split(".")[0],
        user=getpass.getuser(),
        ports=free_ports(3),
        folder=folder,
        plugins=cluster.plugins,
    )
    (folder / "slurm.conf").write_text(text)
    (folder / "munge.key").write_bytes(os.urandom(128))
    (folder / "munge.key").chmod(0o600)
    for name in ("state", "spool-n1", "spool-n2"):
        (folder / name).mkdir()
    for number, device in enumerate(("null", "zero")):
        (folder / f"gpu{number}").symlink_to(f"/dev/{device}")
    (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-1]\n")
    # Under the names that Debian gives them, the daemons ignore Gres.
    for name in ("munged", "slurmctld", "slurmd", "slurmstepd"):
        (folder / name).symlink_to(min(USR.glob(f"sbin/{name}*")))

    def start(name, *words):
        with (folder / "daemons.log").open("a") as log:
            daemons.append(
                subprocess.Popen(
                    [folder / name, *map(str, words)],
                    env=os.environ | cluster.variables,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    cwd=folder,
                    start_new_session=True,
                    preexec_fn=lambda: die_with_parent(parent),
                )
            )

    def ready(condition):
        assert all(d.poll() is None for d in daemons), (folder / "daemons.log").read_text()
        time.sleep(0.1)
        return condition()

    try:
        files = (f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed", "log"))
        start("munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
        wait_until(lambda: ready((folder / "munge.socket").exists))
        start("slurmctld", "-D")
        for node in ("n1", "n2"):
            start("slurmd", "-D", "-N", node, "-d", folder / "slurmstepd")
        idle = ("sinfo", "--noheader", "--partition=usual", "--format=%D %T")
        wait_until(lambda: ready(lambda: cluster.call(*idle, check=False) == "2 idle"))
        yield cluster
    finally:
        for daemon in reversed(daemons):
            kill_descendants(daemon.pid)
            daemon.kill()
            daemon.wait()
