"""Where the tests run: on CUDA when there is one, and otherwise through Triton's interpreter."""

import pytest
import torch

# cuDNN would otherwise run float32 convolutions, the reference's among them, in TF32.
torch.backends.cudnn.allow_tf32 = False

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")

CPU = pytest.param(
    "cpu", marks=pytest.mark.skipif(DEVICE.type != "cpu", reason="this test's tensors are on a GPU")
)
FAST = [CPU, "torch", "triton"]
ALL = ["reference", *FAST]
