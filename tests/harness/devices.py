"""Where the tests run: on CUDA when there is one, and otherwise through Triton's interpreter."""

import torch

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
