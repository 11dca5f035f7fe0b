"""Rows of an embedding table."""

import torch
from torch import Tensor

from fastkge_kernels.common.backends import Backend, dispatch
from fastkge_kernels.common.checks import check_ids, check_tensor
from fastkge_kernels.common.operator import Operator
from fastkge_kernels.ops.gather import reference
from fastkge_kernels.ops.gather.problem import Problem

_OPERATOR = Operator(Problem, differentiable=1, reference=reference.gather)
_BACKENDS = {**_OPERATOR.on("cpu"), "torch": reference.gather, "reference": reference.gather}


def gather(table: Tensor, ids: Tensor, *, backend: Backend = "auto") -> Tensor:
    """`table[ids]` [M, ...], for `table` [N, ...] and int32 or int64 `ids` [M], which may repeat."""
    if table.ndim == 0:
        raise ValueError("table must be [N, ...], not a scalar")
    check_tensor("table", table, table.shape, table.device)
    check_ids("ids", ids, table.device, torch.int32, torch.int64)
    rows: Tensor = dispatch("gather", _BACKENDS, backend, table.device)(Problem(table, ids.long()))
    return rows
