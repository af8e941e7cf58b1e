import gc
import os
import shutil

import pytest
from hypothesis import settings

from .interpreting import quicken
from .product import Product

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]

# Triton reads this when it is imported. A command that a test starts gets it only on request.
if shutil.which("nvidia-smi") is None:
    os.environ["TRITON_INTERPRET"] = "1"

# Inductor's C++ builds in half the time without vector instructions, and no test reads its speed.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")

# Most of a small run is the import of torch, which forked ranks are spared. See `unforked`.
# Tests also run side by side, where idle OpenMP threads would spin on the core of another.
FORKING = {"ORCHESTRATOR_FORK": "1", "OMP_NUM_THREADS": "1"}
for name, value in FORKING.items():
    os.environ.setdefault(name, value)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=100, database=None
)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keeps the garbage collector from walking torch's objects, now and later."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_unconfigure():
    # Or Triton's bindings would report what is frozen as leaked.
    gc.unfreeze()


def pytest_collection_modifyitems(items):
    # Whole runs first, so that short tests fill the gaps at the end.
    items.sort(key=lambda item: "product" not in item.fixturenames)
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
        quicken(monkeypatch.setattr)
    return device


@pytest.fixture
def unforked(monkeypatch):
    """Each rank is a new Python, as it is by default."""
    for name in FORKING:
        monkeypatch.delenv(name)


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
