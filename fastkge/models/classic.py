"""DistMult, ComplEx, TransE and TransH. Each works on a plain or a lifted entity table."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from fastkge.models.entity_table import without_triton
from fastkge.models.model import Model
from fastkge_kernels import Combined, DropoutMask, Form, Queries, combine, cubed_norm, draw_dropout_masks


class BilinearModel(Model):
    """score(h, r, e) = combine(h, r) · e. A subclass supplies `combine`, or names a fused `form`."""

    form: ClassVar[Form | None] = None

    def combine(self, entity: Tensor, relation: Tensor) -> Tensor:
        return _combine(self, entity, relation).vectors

    def cubed_norm(self, vectors: Tensor) -> Tensor:
        return cubed_norm(vectors, is_complex=self.form == "complex")

    def encode(self, entity: Tensor, relation: Tensor) -> Queries:
        mask = _query_mask(self, entity)
        if self._inherits("combine"):
            return Queries(_combine(self, entity, relation, dropout=mask).vectors)
        vectors = self.combine(entity, relation)
        return Queries(mask.apply(vectors) if mask else vectors)

    def encode_with_penalty(
        self, entity: Tensor, relation: Tensor, answer: Tensor | None
    ) -> tuple[Queries, Tensor]:
        if not self._inherits("combine", "encode", "cubed_norm"):
            return super().encode_with_penalty(entity, relation, answer)
        vectors, _, penalty = _combine(
            self, entity, relation, dropout=_query_mask(self, entity), penalised=True, answer=answer
        )
        assert penalty is not None
        return Queries(vectors), penalty

    def _inherits(self, *methods: str) -> bool:
        """One kernel may do the work of several methods only if a subclass has changed none."""
        return all([getattr(type(self), name) is getattr(BilinearModel, name) for name in methods])


class DistMult(BilinearModel):
    """score(h, r, e) = Σ h·r·e (Yang et al., 2015)"""

    form = "product"

    def invert(self, relation: Tensor) -> Tensor:
        return relation


class ComplEx(BilinearModel):
    """score(h, r, e) = Re Σ h·r·conj(e), with rows laid out as [real | imaginary] (Trouillon et al., 2016)"""

    form = "complex"
    entity_parts = 2
    relation_parts = 2

    def invert(self, relation: Tensor) -> Tensor:
        real, imaginary = relation.chunk(2, dim=1)
        return torch.cat([real, -imaginary], dim=1)


class _DistanceModel(Model):
    form: ClassVar[Form]
    # A distance sums hundreds of terms. Between full-sized vectors it would saturate the loss at the start.
    lift_gain = 0.1

    def encode(self, entity: Tensor, relation: Tensor) -> Queries:
        vectors, normals, _ = _combine(self, entity, relation, dropout=_query_mask(self, entity))
        return Queries(vectors, self.settings.distance, normals, self.settings.margin)


class TransE(_DistanceModel):
    """score(h, r, e) = margin − distance(h + r, e), squared L2 or L1 (Bordes et al., 2013)"""

    form = "sum"

    def invert(self, relation: Tensor) -> Tensor:
        return -relation


class TransH(_DistanceModel):
    """TransE on each relation's hyperplane; a row is [translation | normal] (Wang et al., 2014)"""

    form = "hyperplane"
    relation_parts = 2

    def invert(self, relation: Tensor) -> Tensor:
        translation, normal = relation.chunk(2, dim=1)
        return torch.cat([-translation, normal], dim=1)


def _combine(
    model: BilinearModel | _DistanceModel, entity: Tensor, relation: Tensor, **options: Any
) -> Combined:
    if model.form is None:
        raise NotImplementedError(f"{type(model).__name__} must define `combine`")
    return combine(entity, relation, model.form, **options, backend=without_triton(model.backend))


def _query_mask(model: Model, entity: Tensor) -> DropoutMask | None:
    rate = model.settings.query_drop if model.training else 0
    return draw_dropout_masks([(entity.shape, rate)], entity.device)[0] if rate else None
