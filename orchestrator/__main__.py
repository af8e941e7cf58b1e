"""`python -m orchestrator`, and the console script `orchestrator`."""

import gc
import sys


def console() -> int:
    # This process measures nothing, and most of its objects are those of Hydra, pandas and torch.
    gc.set_threshold(100_000)
    try:
        from .cli.main import main

        return main(sys.argv[1:])
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(console())
