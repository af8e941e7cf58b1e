"""The process between the supervisor and the workers: describes the machine, and runs torchrun."""

import gc
import json
import os
import shutil
import signal
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from . import forked
from .launch.lifetime import adopt_orphans, die_with_parent, kill_descendants
from .launch.scratch import Scratch
from .launch.state import Exit
from .launch.variables import module_command
from .records.files import write_json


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

    gc.disable()
    import torch.distributed.run  # noqa: F401

    from .measure.probe import probe_machine, unknown_function

    gc.freeze()
    gc.enable()
    refusal = unknown_function(functions)
    write_json(scratch.machine, {"refusal": refusal} if refusal else probe_machine())
    agent = os.getpid()
    for line in sys.stdin:
        order = json.loads(line)
        crew = Scratch(Path(order["scratch"]))
        if order["fork"]:
            forked.preload(crew)
        if (child := os.fork()) == 0:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            die_with_parent(agent)
            _torchrun(crew, order)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        kill_descendants(agent)
        write_json(crew.ended, code)
    leave(0)


def _torchrun(scratch: Scratch, order: dict[str, Any]) -> NoReturn:
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    status = 1
    try:
        # torchrun reads its options from PET_ variables too, and a cluster may have set some.
        for name in [name for name in os.environ if name.startswith("PET_")]:
            del os.environ[name]
        os.environ.update(order["environ"])
        if order["fork"]:
            forked.launch(scratch, order["options"])
        else:
            torchrun.main([*order["options"], *module_command("worker", scratch.root, os.getpid())])
        status = 0
    except ChildFailedError as error:
        # Keepers exit with 0 whatever their worker did, so this one was killed itself. The
        # others ended on torchrun's SIGTERM, with 143.
        rank, failure = min(error.failures.items(), key=lambda item: item[1].exitcode == 143)
        write_json(scratch.exit(rank), Exit(failure.exitcode))
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


if __name__ == "__main__":
    main(Scratch(Path(sys.argv[1])), int(sys.argv[2]), sys.argv[3:])
