"""The process between the supervisor and the workers. Describes the machine, and runs torchrun."""

import atexit
import os
import shutil
import signal
import sys
import time
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from ..results.files import from_json, write_json
from . import worker
from .blame import Exit
from .lifetime import adopt_orphans, die_with_parent, kill_descendants
from .protocol import Scratch, TorchrunCall
from .variables import module_command


def _fork_ranks(scratch: Scratch, options: Sequence[str]) -> None:
    """As torchrun's `main` with these options does for the worker's module."""
    from torch.distributed import run as torchrun
    from torch.distributed.launcher import elastic_launch

    parsed = torchrun.parse_args([*options, "--start-method=fork", "worker"])
    handlers = {signum: signal.getsignal(signum) for signum in signal.valid_signals()}

    def rank(parent: int) -> None:
        for signum, handler in handlers.items():
            if signal.getsignal(signum) != handler:
                signal.signal(signum, handler)
        die_with_parent(parent)
        # torchrun wants this function to return, which a reaper never does.
        own = os.getpid()
        if (reaper := os.fork()) == 0:
            _run_reaper(scratch, own)
        if code := os.waitstatus_to_exitcode(os.waitpid(reaper, 0)[1]):
            if code < 0:
                os.kill(own, -code)
            os._exit(abs(code))

    elastic_launch(torchrun.config_from_args(parsed)[0], rank)(os.getpid())


def _run_reaper(scratch: Scratch, parent: int) -> NoReturn:
    status = 1
    try:
        os.setsid()
        worker.main(scratch, parent)
        atexit._run_exitfuncs()
        sys.stdout.flush()
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def main(scratch: Scratch, supervisor: int, functions: Sequence[str]) -> NoReturn:
    def leave(signum: int, frame: object = None) -> NoReturn:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        kill_descendants(os.getpid())
        if os.getppid() != supervisor:
            shutil.rmtree(scratch.root, ignore_errors=True)
        os._exit(128 + signum if signum else 0)

    signal.signal(signal.SIGTERM, leave)
    die_with_parent(supervisor, signal.SIGTERM)
    adopt_orphans()

    worker.import_frozen("torch.distributed.run")
    machine = worker.import_frozen("orchestrator.measure.machine")
    write_json(scratch.machine, machine.unknown_function(functions) or machine.probe_machine())
    agent = os.getpid()
    for line in sys.stdin:
        call = from_json(line, TorchrunCall)
        workers = Scratch(Path(call.scratch))
        if call.fork:
            worker.import_frozen(workers.read_job().spec.module)
        if (child := os.fork()) == 0:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            die_with_parent(agent)
            _torchrun(workers, call)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        kill_descendants(agent)
        write_json(workers.ended, code)
    leave(0)


def _torchrun(scratch: Scratch, call: TorchrunCall) -> NoReturn:
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    status = 1
    try:
        # torchrun reads its options from PET_ variables too, and a cluster may have set some.
        for name in [name for name in os.environ if name.startswith("PET_")]:
            del os.environ[name]
        os.environ.update(call.environ)
        time.sleep(call.delay_s)
        if call.fork:
            _fork_ranks(scratch, call.options)
        else:
            command = module_command("launch.worker", scratch.root, os.getpid())
            torchrun.main([*call.options, *command])
        status = 0
    except ChildFailedError as error:
        # Reapers exit with 0 whatever their worker did, so this one was killed itself. The
        # others ended on torchrun's SIGTERM, with 143.
        rank, failure = min(error.failures.items(), key=lambda item: item[1].exitcode == 143)
        scratch.report(rank, "exit", Exit(failure.exitcode))
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


if __name__ == "__main__":
    main(Scratch(Path(sys.argv[1])), int(sys.argv[2]), sys.argv[3:])
