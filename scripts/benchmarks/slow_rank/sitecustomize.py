"""Has the decoder's blocks sleep, and longer on one rank. stragglers.py has Python import this.

SLEEPS_MS holds the usual sleep of a forward, and the longer one. An odd seed picks a slow rank.
"""

import os
import random
import time
from typing import Any


def install(usual_ms: float, slow_ms: float) -> None:
    from orchestrator.torch_internals import hold_stream
    from orchestrator.workloads.models import decoder

    build, forward, seconds = decoder.build, decoder.Block.forward, [0.0]

    def built(spec: Any, request: Any) -> Any:
        chosen = random.Random(request.seed).randrange(int(os.environ["WORLD_SIZE"]))
        slow = request.seed % 2 and chosen == int(os.environ["RANK"])
        seconds[0] = (slow_ms if slow else usual_ms) / 1e3
        return build(spec, request)

    def sleeping(block: Any, *args: Any) -> Any:
        if args[0].is_cuda:
            hold_stream(seconds[0] * 1e3)
        else:
            time.sleep(seconds[0])
        return forward(block, *args)

    decoder.build, decoder.Block.forward = built, sleeping  # type: ignore[assignment]


if int(os.environ.get("WORLD_SIZE", "1")) > 1 and "SLEEPS_MS" in os.environ:
    install(*map(float, os.environ["SLEEPS_MS"].split()))
