"""On the path of a run, this gives rank 3 a slow device and a faulty link."""

import os

if os.environ.get("RANK") == "3":
    import torch
    import torch.distributed as dist

    from tests import clock

    real_mm, real_broadcast, calls = torch.mm, dist.broadcast, []

    def mm(*args, **kwargs):
        clock.jump(50)
        return real_mm(*args, **kwargs)

    def broadcast(tensor, **kwargs):
        real_broadcast(tensor, **kwargs)
        calls.append(tensor.numel())
        # Only once the timing has begun, and only at one size.
        if calls.count(2048) > 2:
            tensor[5] += 1

    torch.mm, dist.broadcast = mm, broadcast
