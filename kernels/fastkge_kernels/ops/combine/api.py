"""The query of a classic model, from its entity's and its relation's rows."""

from typing import NamedTuple, get_args

import torch
from torch import Tensor

from fastkge_kernels.common.backends import Backend, dispatch
from fastkge_kernels.common.checks import check_choice, check_tensor
from fastkge_kernels.common.dropout import DropoutMask, unpack_dropout
from fastkge_kernels.common.operator import Operator
from fastkge_kernels.ops.combine import reference
from fastkge_kernels.ops.combine.problem import Form, Problem

_OPERATOR = Operator(Problem, differentiable=3, results=3, reference=reference.combine)
_BACKENDS = {**_OPERATOR.on("cpu"), "torch": reference.combine, "reference": reference.combine}


class Combined(NamedTuple):
    vectors: Tensor  # float32 [B, d], after dropout
    normals: Tensor | None
    penalty: Tensor | None


def combine(
    entity: Tensor,
    relation: Tensor,
    form: Form,
    *,
    dropout: DropoutMask | None = None,
    penalised: bool = False,
    answer: Tensor | None = None,
    backend: Backend = "auto",
) -> Combined:
    """Query vectors, their normals and, if `penalised`, the `cubed_norm` of entity, relation and `answer`.

    form        entity h, [B, d]      relation r                   vector
    product                           [B, d]                       h ∘ r
    complex     [real | imaginary]    [B, d], likewise             the complex product h r
    sum                               [B, d]                       h + r
    hyperplane                        [B, 2d]: [t | n]             h − (h·w) w + t, normal w = n / ‖n‖
    """
    check_choice("form", form, get_args(Form))
    if entity.ndim != 2 or (form == "complex" and entity.shape[1] % 2):
        raise ValueError(f"entity must be [B, d], with an even d if it is complex, not {list(entity.shape)}")
    (batch, width), device, has_normals = entity.shape, entity.device, form == "hyperplane"
    problem = Problem(
        entity, relation, answer if penalised else None, *unpack_dropout(dropout), form, penalised
    )
    check_tensor("entity", entity, (batch, width), device)
    check_tensor("relation", relation, (batch, 2 * width if has_normals else width), device)
    check_tensor("answer", answer, (batch, width), device)
    check_tensor("dropout", problem.keep, (batch, width), device, torch.bool)
    vectors, normals, penalty = dispatch("combine", _BACKENDS, backend, device)(problem)
    return Combined(vectors, normals if has_normals else None, penalty if penalised else None)
