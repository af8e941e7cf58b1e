import os
import shutil

import pytest
from hypothesis import settings

from .product import Product

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]

# Triton reads this when it is imported. A command that a test starts gets it only on request.
if shutil.which("nvidia-smi") is None:
    os.environ["TRITON_INTERPRET"] = "1"

# Inductor's C++ builds in half the time without vector instructions, and no test reads its speed.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=100, database=None
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    marked = [item for item in items if item.get_closest_marker("gpu")]
    if marked:
        import torch

        for item in marked:
            item.add_marker(pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


@pytest.fixture
def kernel_device(device, monkeypatch):
    """A device on which this process can run Triton's kernels."""
    if (device == "cpu") != (os.getenv("TRITON_INTERPRET") == "1"):
        pytest.skip("a process runs Triton either on the GPU or in the interpreter")
    if device == "cpu":
        from orchestrator.workloads.kernels import tiles

        # The interpreter's time goes by programs, and the GPU's tile has one for eight columns.
        monkeypatch.setattr(tiles, "column_sums", lambda: tiles.Tile(2, 512, 4))
    return device


@pytest.fixture
def product(tmp_path):
    """The real command line. Every test that uses it also checks that no process is left."""
    product = Product(tmp_path)
    yield product
    left = product.processes()
    names = [" ".join(process.cmdline()) for process in left]
    for process in left:
        process.kill()
    assert not names
