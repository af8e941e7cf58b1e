import gc
import sys

if __name__ == "__main__":
    # This process measures nothing, and most of its objects are those of Hydra, pandas and torch.
    gc.set_threshold(100_000)
    try:
        from .cli import main

        sys.exit(main(sys.argv[1:]))
    except KeyboardInterrupt:
        sys.exit(130)
