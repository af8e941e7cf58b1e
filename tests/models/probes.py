"""Small user models that misbehave on request. PROBE holds the request, as JSON.

Under `seeds` it holds one for each case of a sweep over `seed`.
"""

import ctypes
import json
import os
import signal
import subprocess
import sys
import time

import torch
from torch import nn

REQUEST = json.loads(os.environ.get("PROBE", "{}"))
PROBE = {}
WIDTH = 32


def misbehave(action, device):
    if action == "pause":
        time.sleep(PROBE["seconds"])
    elif action == "raise":
        raise ValueError("bad [bold]batch[/bold]")
    elif action == "segfault":
        ctypes.string_at(0)
    elif action == "exit":
        os._exit(0)
    elif action == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    elif action == "wait":
        print("waiting", flush=True)
        while not os.path.exists(PROBE["file"]):  # noqa: PTH110
            time.sleep(0.05)
    elif action == "print":
        print("noise" * 10_000)
    elif action == "sys.exit":
        sys.exit("set DATA_DIR")
    elif action == "stop":
        os.kill(os.getpid(), signal.SIGSTOP)
    elif action == "oom":
        torch.empty(2**48, device=device)
    elif action == "assert":
        torch.zeros(1, device=device)[torch.tensor([7], device=device)].item()
    elif action == "hang":
        # Through libc, since a GPU's backward does not run in the main thread.
        ctypes.CDLL(None).signal(signal.SIGTERM, ctypes.c_void_p(signal.SIG_IGN))
        subprocess.Popen(["sleep", "600"], start_new_session=True)
        print("hanging", flush=True)
        time.sleep(600)


class Block(nn.Module):
    def __init__(self, acts):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH)
        self.acts, self.calls = acts, 0

    def forward(self, x):
        self.calls += 1
        y = torch.tanh(self.linear(x))
        if self.acts:
            time.sleep(PROBE.get("base_seconds", 0))
            mine = int(os.environ["RANK"]) == PROBE.get("rank")
            if (
                mine
                and self.calls > PROBE.get("after", 0)
                and self.calls % PROBE.get("every", 1) == 0
            ):
                if PROBE.get("in_backward"):
                    y.register_hook(lambda grad: misbehave(PROBE["action"], grad.device))
                else:
                    misbehave(PROBE["action"], x.device)
        return y


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block(acts=index == 1) for index in range(3))

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x.float().square().mean()


def make(batch_size, seq_len):
    PROBE.clear()
    PROBE.update(REQUEST.get("seeds", {}).get(str(torch.initial_seed()), REQUEST))
    print(f"process {os.getpid()}")
    print("noise on stdout")
    print("noise on stderr", file=sys.stderr)
    return Net(), (torch.randn(batch_size, seq_len, WIDTH),)
