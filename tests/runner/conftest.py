import tempfile
from pathlib import Path

import pytest

from . import cluster


@pytest.fixture(scope="session")
def daemons():
    if reason := cluster.why_not():
        pytest.skip(reason)
    # Not under pytest's folder: the path of a socket must be short.
    with (
        tempfile.TemporaryDirectory(prefix="slurm-") as folder,
        cluster.running(Path(folder)) as running,
    ):
        yield running


@pytest.fixture
def slurm(daemons, product):
    product.variables |= daemons.variables
    yield daemons
    daemons.cancel_all()
