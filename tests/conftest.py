import os

import pytest
import torch
from hypothesis import settings

from tests.harness.devices import DEVICE

if DEVICE.type == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"
os.environ.setdefault("FASTKGE_CHECK_BOUNDS", "1")
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

settings.register_profile("seeded", derandomize=True, max_examples=25, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
