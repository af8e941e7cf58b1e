"""torchrun for a script on the CPU, whose ranks share one import of torch."""

import gc
import sys

if __name__ == "__main__":
    gc.disable()
    from torch.distributed import run

    import orchestrator.benchmarks.model.worker
    import orchestrator.plan.request  # noqa: F401

    gc.freeze()
    gc.enable()
    run.main(["--start-method=fork", "--run-path", *sys.argv[1:]])
