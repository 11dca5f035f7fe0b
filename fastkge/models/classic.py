"""DistMult, ComplEx, TransE and TransH. Each works on a plain or a lifted entity table."""

import torch
from torch import Tensor
from torch.nn import functional as F

from fastkge.models.model import Model
from fastkge_kernels import Queries, draw_dropout_masks


class BilinearModel(Model):
    """score(h, r, e) = combine(h, r) · e"""

    def combine(self, entity: Tensor, relation: Tensor) -> Tensor:
        raise NotImplementedError

    def encode(self, entity: Tensor, relation: Tensor) -> Queries:
        return Queries(_dropout(self, self.combine(entity, relation)))


class DistMult(BilinearModel):
    """score(h, r, e) = Σ h·r·e (Yang et al., 2015)"""

    def combine(self, entity: Tensor, relation: Tensor) -> Tensor:
        return entity * relation

    def invert(self, relation: Tensor) -> Tensor:
        return relation


class ComplEx(BilinearModel):
    """score(h, r, e) = Re Σ h·r·conj(e), with rows laid out as [real | imaginary] (Trouillon et al., 2016)"""

    entity_parts = 2
    relation_parts = 2

    def combine(self, entity: Tensor, relation: Tensor) -> Tensor:
        a, b = entity.chunk(2, dim=1)
        c, d = relation.chunk(2, dim=1)
        return torch.cat([a * c - b * d, a * d + b * c], dim=1)

    def invert(self, relation: Tensor) -> Tensor:
        real, imaginary = relation.chunk(2, dim=1)
        return torch.cat([real, -imaginary], dim=1)

    def cubed_norm(self, vectors: Tensor) -> Tensor:
        squares = vectors.square().unflatten(1, (2, -1)).sum(1)
        return torch.sum(squares * (squares + 1e-12).sqrt())  # the root has no gradient at 0


class _DistanceModel(Model):
    # A distance sums hundreds of terms. Between full-sized vectors it would saturate the loss at the start.
    lift_gain = 0.1


class TransE(_DistanceModel):
    """score(h, r, e) = margin − distance(h + r, e), squared L2 or L1 (Bordes et al., 2013)"""

    def encode(self, entity: Tensor, relation: Tensor) -> Queries:
        return Queries(_dropout(self, entity + relation), self.settings.distance, None, self.settings.margin)

    def invert(self, relation: Tensor) -> Tensor:
        return -relation


class TransH(_DistanceModel):
    """TransE on each relation's hyperplane; a row is [translation | normal] (Wang et al., 2014)"""

    relation_parts = 2

    def encode(self, entity: Tensor, relation: Tensor) -> Queries:
        translation, normal = relation.chunk(2, dim=1)
        normal = self.unit(normal)
        projected = entity - (entity * normal).sum(1, keepdim=True) * normal
        return Queries(
            _dropout(self, projected + translation), self.settings.distance, normal, self.settings.margin
        )

    def unit(self, normal: Tensor) -> Tensor:
        return F.normalize(normal, dim=1)

    def invert(self, relation: Tensor) -> Tensor:
        translation, normal = relation.chunk(2, dim=1)
        return torch.cat([-translation, normal], dim=1)


def _dropout(model: Model, vectors: Tensor) -> Tensor:
    if not (model.training and model.settings.query_drop):
        return vectors
    (mask,) = draw_dropout_masks([(vectors.shape, model.settings.query_drop)], vectors.device)
    return mask.apply(vectors) if mask else vectors
