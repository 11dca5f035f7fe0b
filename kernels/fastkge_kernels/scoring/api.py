"""All scores of some queries, for callers that want the matrix itself."""

import torch
from torch import Tensor

from fastkge_kernels.common.backends import Backend, Precision, dispatch
from fastkge_kernels.scoring import chunked, reference
from fastkge_kernels.scoring.types import Queries


def _reference(queries: Queries, entities: Tensor, bias: Tensor | None, precision: Precision) -> Tensor:
    with torch.autocast(entities.device.type, torch.bfloat16, enabled=precision == "bf16"):
        return reference.scores(queries, entities, bias)


_BACKENDS = {**dict.fromkeys(("triton", "cpu", "torch"), chunked.scores), "reference": _reference}


def scores(
    queries: Queries,
    entities: Tensor,
    *,
    bias: Tensor | None = None,
    backend: Backend = "auto",
    precision: Precision = "fp32",
) -> Tensor:
    """Differentiable [B, N] scores of `entities` [N, d] with `bias` [N].

    With nothing to fuse into it this is a plain product, which every backend leaves to PyTorch's library.
    """
    return dispatch("scores", _BACKENDS, backend, entities.device, precision)(
        queries, entities, bias, precision
    )
