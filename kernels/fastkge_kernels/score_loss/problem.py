"""One call of `score_loss` as a flat record, which is also the argument list of its operators."""

from typing import Literal, NamedTuple

from torch import Tensor

from fastkge_kernels.backend import Precision
from fastkge_kernels.scoring.types import KnownAnswers, Metric

Loss = Literal["sigmoid", "softmax"]

SCHEMA = (
    "Tensor vectors, Tensor? normals, Tensor entities, Tensor? bias, Tensor? targets, Tensor? negatives, "
    "Tensor? entity_ids, Tensor? starts, Tensor? ends, Tensor? answers, "
    "str metric, float margin, str loss, float smoothing, SymInt num_entities, str precision"
)
WEIGHTS, TENSORS = 4, 10  # how many leading fields have gradients, and how many are tensors


class Problem(NamedTuple):
    vectors: Tensor
    normals: Tensor | None
    entities: Tensor
    bias: Tensor | None
    targets: Tensor | None
    negatives: Tensor | None
    entity_ids: Tensor | None
    starts: Tensor | None
    ends: Tensor | None
    answers: Tensor | None
    metric: Metric
    margin: float
    loss: Loss
    smoothing: float
    num_entities: int
    precision: Precision

    def weights(self) -> tuple[Tensor, Tensor | None, Tensor, Tensor | None]:
        return self.vectors, self.normals, self.entities, self.bias

    def known(self, queries: slice = slice(None)) -> KnownAnswers | None:
        if self.starts is None or self.ends is None or self.answers is None:
            return None
        return KnownAnswers(self.starts[queries], self.ends[queries], self.answers)

    def ids_of(self, rows: Tensor) -> Tensor:
        return rows if self.entity_ids is None else self.entity_ids[rows]

    def candidate_count(self) -> int:
        return self.entities.shape[0] if self.negatives is None else 1 + self.negatives.shape[-1]

    def negative_weight(self) -> float:
        """How many entities one negative stands for."""
        return 1.0 if self.negatives is None else self.num_entities / max(1, self.negatives.shape[-1])

    def label_floor(self) -> float:
        """The sigmoid loss's label for a negative."""
        return min(1 / self.num_entities, self.smoothing)

    def divisor(self) -> int:
        return max(1, self.vectors.shape[0]) * (self.candidate_count() if self.loss == "sigmoid" else 1)
