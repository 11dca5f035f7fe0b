"""The classic models' queries, as their papers state them."""

import torch
from torch import Tensor
from torch.nn import functional as F

from fastkge_kernels.common.dropout import dropped
from fastkge_kernels.ops.combine.problem import SMOOTHING, Problem


def cubed_norm(vectors: Tensor, is_complex: bool = False) -> Tensor:
    """Σ |x|³ over all of `vectors` [B, d], the N3 penalty of Lacroix et al. (2018)."""
    if not is_complex:
        return vectors.abs().pow(3).sum()
    squares = vectors.square().unflatten(1, (2, -1)).sum(1)
    return torch.sum(squares * (squares + SMOOTHING).sqrt())


def combine(problem: Problem) -> tuple[Tensor, Tensor | None, Tensor | None]:
    dtype = torch.promote_types(problem.entity.dtype, torch.float32)
    entity, relation, normal = problem.entity.to(dtype), problem.relation.to(dtype), None
    if problem.form == "product":
        vectors = entity * relation
    elif problem.form == "complex":
        (a, b), (c, d) = entity.chunk(2, dim=1), relation.chunk(2, dim=1)
        vectors = torch.cat([a * c - b * d, a * d + b * c], dim=1)
    elif problem.form == "sum":
        vectors = entity + relation
    else:
        translation, normal = relation.chunk(2, dim=1)
        normal = F.normalize(normal, dim=1)
        vectors = entity - (entity * normal).sum(1, keepdim=True) * normal + translation
    penalty = None
    if problem.penalised:
        factors = (
            [entity, relation] if problem.answer is None else [entity, relation, problem.answer.to(dtype)]
        )
        penalty = torch.stack([cubed_norm(each, problem.form == "complex") for each in factors]).sum()
    return dropped(vectors, problem.keep, problem.keep_scale), normal, penalty
