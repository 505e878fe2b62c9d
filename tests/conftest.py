import os
from pathlib import Path

import pytest
from hypothesis import settings

# As in a worker. On these small tensors, more threads only wait for each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Ray's workers would otherwise give way to the tests that run beside them.
os.environ.setdefault("RAY_worker_niceness", "0")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def real_data():
    """The folder of open data sets that docs/development.md lists."""
    if not os.environ.get("EHR_TEST_DATA"):
        pytest.skip("EHR_TEST_DATA does not name the folder of real open data")
    return Path(os.environ["EHR_TEST_DATA"]).resolve()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")
