"""One call of `score_loss`."""

from typing import Literal, NamedTuple

from torch import Tensor

from fastkge_kernels.common.backends import Precision
from fastkge_kernels.scoring.types import KnownAnswers, Metric, Queries, known_answers

Loss = Literal["sigmoid", "softmax"]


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

    def queries(self) -> Queries:
        return Queries(self.vectors, self.metric, self.normals, self.margin)

    def known(self) -> KnownAnswers | None:
        return known_answers(self.starts, self.ends, self.answers)

    def select(self, queries: slice) -> "Problem":
        """The same problem for a run of its queries."""
        names = ["vectors", "normals", "targets", "starts", "ends"]
        names += ["negatives"] if self.negatives is not None and self.negatives.ndim == 2 else []
        chosen = {name: getattr(self, name) for name in names}
        return self._replace(**{name: each[queries] for name, each in chosen.items() if each is not None})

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
