"""All scores of some queries, for callers that want the matrix itself."""

import torch
from torch import Tensor

from fastkge_kernels.backend import Backend, Precision, resolve_backend
from fastkge_kernels.scoring import reference, torch_backend
from fastkge_kernels.scoring.types import Queries


def scores(
    queries: Queries,
    entities: Tensor,
    *,
    bias: Tensor | None = None,
    backend: Backend = "auto",
    precision: Precision = "fp32",
) -> Tensor:
    """Differentiable [B, N] scores of `entities` [N, d] with `bias` [N].

    With nothing to fuse into it this is a plain product, which the Triton backend leaves to cuBLAS.
    """
    if resolve_backend(backend, entities.device) != "reference":
        return torch_backend.scores(queries, entities, bias, precision)
    with torch.autocast(entities.device.type, torch.bfloat16, enabled=precision == "bf16"):
        return reference.scores(queries, entities, bias)
