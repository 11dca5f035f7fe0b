"""What all models share: the tables, and the way from ids to losses, scores and ranks."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from fastkge.errors import UserError
from fastkge.models.entity_table import EntityTable, Fetch, without_triton
from fastkge.settings import CUSTOM, parse_settings
from fastkge_kernels import (
    Backend,
    EntityRows,
    KnownAnswers,
    Precision,
    Queries,
    cubed_norm,
    fastest_precision,
    gather,
    resolve_backend,
    score_loss,
    scores,
)
from fastkge_kernels.common.private import assert_in_graph


class Model(nn.Module):
    """A subclass supplies `encode`. Relation `r + R` is the inverse of `r`: it asks for heads.

    Keyword arguments are those of `fastkge.Settings`.
    """

    entity_parts: ClassVar[int] = 1
    """Vectors of width `dim` that make an entity: 2 for real and imaginary parts."""
    relation_parts: ClassVar[int] = 1
    lift_gain: ClassVar[float] = 1.0
    """The size of lifted vectors at the start, against that of their narrow rows."""
    multiplied: ClassVar[tuple[str, ...]] = ()
    """The weights that enter only one large product, which `encode` gets through `operand`."""

    bias: Tensor | None

    def __init__(self, num_entities: int, num_relations: int, **settings: Any) -> None:
        super().__init__()
        self.settings = chosen = parse_settings({**settings, "model": self.name()})
        self.num_entities = num_entities
        self.num_relations = num_relations
        self.entities = EntityTable(
            num_entities, chosen.dim, self.entity_parts, chosen.lift_plan, self.lift_gain
        )
        rows = 2 * num_relations if chosen.reciprocal else num_relations
        self.relations = nn.Parameter(
            nn.init.xavier_normal_(torch.empty(rows, self.relation_parts * chosen.dim))
        )
        self.register_parameter("bias", None)
        self.stand_ins: dict[str, Tensor] = {}  # during a training step: bf16 copies of `multiplied` weights

    @classmethod
    def name(cls) -> str:
        return cls.__name__.lower() if cls.__module__.startswith("fastkge.models.") else CUSTOM + cls.__name__

    def encode(self, entity: Tensor, relation: Tensor) -> Queries:
        """Queries from entity vectors [B, entity_parts · dim] and relation rows [B, relation_parts · dim]."""
        raise NotImplementedError

    def invert(self, relation: Tensor) -> Tensor:
        """The rows of the inverse relations, for `reciprocal=False`."""
        raise UserError(f"reciprocal=false needs {type(self).__name__} to define `invert`")

    def cubed_norm(self, vectors: Tensor) -> Tensor:
        """Σ |x|³, the N3 penalty of Lacroix et al. (2018)."""
        return cubed_norm(vectors)

    def encode_with_penalty(
        self, entity: Tensor, relation: Tensor, answer: Tensor | None
    ) -> tuple[Queries, Tensor]:
        """`encode`, and the `cubed_norm` of the triples' vectors."""
        penalty = self.cubed_norm(entity) + self.cubed_norm(relation)
        return self.encode(entity, relation), penalty if answer is None else penalty + self.cubed_norm(answer)

    def operand(self, name: str, weight: Tensor) -> Tensor:
        return self.stand_ins.get(name, weight)

    @property
    def device(self) -> torch.device:
        return self.relations.device

    @property
    def backend(self) -> Backend:
        return resolve_backend(self.settings.backend, self.device)

    @property
    def precision(self) -> Precision:
        """The setting in training. Evaluation is always at float32 accuracy."""
        if not self.training:
            return "fp32"
        chosen = self.settings.precision
        return fastest_precision(self.device, self.backend) if chosen == "auto" else chosen

    def embed(self, ids: Tensor | None = None) -> Tensor:
        """Entity vectors [M, width] for the ids [M], or for all entities."""
        vectors: Tensor = self.entities(ids, self.backend, self.precision)
        return vectors

    def candidates(self) -> Tensor | EntityRows:
        """All entities, for `rank` and `top_k`. A lifted table is widened a chunk at a time."""
        if self.entities.plan is None:
            return self.embed()
        return EntityRows(self.num_entities, self.entities.width, self.embed)

    def relation_rows(self, ids: Tensor, fetch: Fetch | None = None) -> Tensor:
        if self.settings.reciprocal:
            return self._rows(self.relations, [ids], fetch)[0]
        return self._rows(torch.cat([self.relations, self.invert(self.relations)]), [ids], None)[0]

    def _rows(self, table: Tensor, ids: list[Tensor], fetch: Fetch | None) -> Sequence[Tensor]:
        """The rows for each of several lists of ids, from one pass over the table."""
        joined, sizes = ids[0] if len(ids) == 1 else torch.cat(ids), [each.shape[0] for each in ids]
        if fetch and (pieces := fetch(table, joined, sizes)):
            return pieces
        rows = gather(table, joined, backend=without_triton(self.backend))
        return [rows] if len(ids) == 1 else rows.split(sizes)

    def _vectors(self, ids: list[Tensor], fetch: Fetch | None) -> Sequence[Tensor]:
        if self.entities.plan is None:
            return self._rows(self.entities.rows, ids, fetch)
        joined, sizes = torch.cat(ids), [each.shape[0] for each in ids]
        narrow = fetch(self.entities.rows, joined, [joined.shape[0]]) if fetch else None
        lifted: Tensor = (
            self.entities(None, self.backend, self.precision, narrow[0]) if narrow else self.embed(joined)
        )
        return torch.split(lifted, sizes)

    def queries(self, entities: Tensor, relations: Tensor) -> Queries:
        """Encode ids [B] that are known to be in range."""
        return self.encode(self.embed(entities), self.relation_rows(relations))

    def scores(self, heads: Tensor, relations: Tensor) -> Tensor:
        """Logits [B, N] of every entity as the answer of (head, relation, ?)."""
        _check_ids("heads", heads, self.num_entities)
        _check_ids("relations", relations, 2 * self.num_relations)
        queries = self.queries(heads.long(), relations.long())
        return scores(queries, self.embed(), bias=self.bias, backend=self.backend, precision=self.precision)

    def loss(
        self, triples: Tensor, negatives: Tensor | None = None, known: KnownAnswers | None = None
    ) -> Tensor:
        """The mean loss of triples [B, 3] against negatives: [X] shared, [B, X] per query, or None for all.

        Answers in `known` do not count as negatives.
        """
        if triples.dim() != 2 or triples.shape[1] != 3:
            raise UserError(f"triples must have the shape [B, 3], not {list(triples.shape)}")
        _check_ids("heads and tails", triples[:, ::2], self.num_entities)
        _check_ids("relations", triples[:, 1], 2 * self.num_relations)
        if negatives is not None:
            _check_ids("negatives", negatives, self.num_entities)
            negatives = negatives.long()
        heads, relations, tails = triples.long().unbind(1)
        return self.unchecked_loss(heads, relations, tails, negatives, known)

    def unchecked_loss(
        self,
        heads: Tensor,
        relations: Tensor,
        tails: Tensor | None,
        negatives: Tensor | None,
        known: KnownAnswers | None,
        fetch: Fetch | None = None,
    ) -> Tensor:
        """`loss` for int64 ids known to be in range: it reads nothing back. No `tails` means KvsAll."""
        bias, entity_ids, batch = self.bias, None, heads.shape[0]
        penalised = [tails] if self.settings.n3 and tails is not None else []
        if tails is not None and negatives is not None and negatives.dim() == 1:
            # Shared candidates touch few rows: fetch just those, and score them as a small table.
            entity_ids = torch.cat([tails, negatives])
            entity, table, *answer = self._vectors([heads, entity_ids, *penalised], fetch)
            bias = None if bias is None else self._rows(bias, [entity_ids], fetch)[0]
            tails, negatives = torch.arange(table.shape[0], device=table.device).split(
                [batch, negatives.shape[0]]
            )
        else:
            table = self.embed()
            entity, *answer = self._rows(table, [heads, *penalised], None if self.entities.plan else fetch)
        relation = self.relation_rows(relations, fetch)
        if self.settings.n3:
            queries, penalty = self.encode_with_penalty(entity, relation, answer[0] if answer else None)
        else:
            queries, penalty = self.encode(entity, relation), None
        loss = score_loss(
            queries,
            table,
            tails,
            negatives=negatives,
            bias=bias,
            known=known,
            loss=self.settings.loss,
            smoothing=self.settings.label_smoothing,
            entity_ids=entity_ids,
            num_entities=self.num_entities,
            backend=self.backend,
            precision=self.precision,
        )
        return loss if penalty is None else loss.add(penalty, alpha=self.settings.n3 / batch)


def _check_ids(name: str, ids: Tensor, count: int) -> None:
    if ids.dtype not in (torch.int32, torch.int64):
        raise UserError(f"{name} must be int32 or int64 ids, not {ids.dtype}")
    outside = ((ids < 0) | (ids >= count)).any()
    message = f"{name} must be ids from 0 to {count - 1}"
    if torch.compiler.is_compiling():  # a traced graph cannot branch on a value
        assert_in_graph(~outside, message)
    elif outside:
        raise UserError(f"{message}, but range from {int(ids.min())} to {int(ids.max())}")
