"""The process between the supervisor and the workers: describes the machine, then is torchrun."""

import json
import os
import sys
import traceback
from pathlib import Path

from .errors import nearest
from .launch.lifetime import adopt_orphans, die_with_parent, kill_descendants
from .launch.scratch import Scratch
from .launch.state import Exit
from .records.files import write_json


def main(scratch: Scratch, supervisor: int, function: str) -> None:
    die_with_parent(supervisor)
    adopt_orphans()

    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    from .measure.probe import probe_machine
    from .workloads.ops.pointwise import find_function, function_names

    if function and find_function(function.removesuffix("_")) is None:
        match = nearest(function, function_names())
        hint = f" Did you mean {match}?" if match else ""
        write_json(scratch.machine, {"refusal": f"torch has no function called {function}.{hint}"})
        return
    write_json(scratch.machine, probe_machine())
    order = json.loads(sys.stdin.read())
    # torchrun reads its options from PET_ variables too, and a cluster may have set some.
    for name in [name for name in os.environ if name.startswith("PET_")]:
        del os.environ[name]
    os.environ.update(order["environ"])
    status = 1
    try:
        torchrun.main(order["arguments"])
        status = 0
    except ChildFailedError as error:
        # Keepers exit with 0 whatever their worker did, so this one was killed itself. The
        # others ended on torchrun's SIGTERM, with 143.
        rank, failure = min(error.failures.items(), key=lambda item: item[1].exitcode == 143)
        write_json(scratch.exit(rank), Exit(failure.exitcode))
    except BaseException:
        traceback.print_exc()
    finally:
        kill_descendants(os.getpid())
        os._exit(status)


if __name__ == "__main__":
    main(Scratch(Path(sys.argv[1])), int(sys.argv[2]), sys.argv[3])
