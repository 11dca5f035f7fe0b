"""The five models, plain or lifted, with learned inverse relations."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from bench.baseline.layers import LiftNet, MultiscaleConv, TokenAttention, projection
from bench.baseline.recipe import Recipe
from bench.baseline.scoring import KnownBits, Query, sampled_loss, scores, shared_logits


class Model(nn.Module):
    entity_parts = relation_parts = 1
    bias: Tensor | None

    def __init__(self, recipe: Recipe, entities: int, relations: int) -> None:
        super().__init__()
        self.recipe = recipe
        width = self.entity_parts * (recipe.lift or recipe.dim)
        self.entities = nn.Embedding(entities, width, sparse=recipe.row_updates)
        self.relations = nn.Embedding(2 * relations, self.relation_parts * recipe.dim)
        self.lift = LiftNet(recipe.lift, recipe.lift_shapes) if recipe.lift else nn.Identity()
        self.dropout = nn.Dropout(recipe.query_drop)
        self.register_parameter("bias", None)
        # Scores of the default N(0, 1) rows are so large that the softmax is full of slow subnormal numbers.
        nn.init.xavier_normal_(self.relations.weight)
        if recipe.lift:
            nn.init.normal_(self.entities.weight, std=0.3)
        else:
            nn.init.xavier_normal_(self.entities.weight)

    def encode(self, entity: Tensor, relation: Tensor) -> Query:
        raise NotImplementedError

    def cubed_norm(self, vectors: Tensor) -> Tensor:
        return vectors.abs().pow(3).sum()

    def table(self) -> Tensor:
        table: Tensor = self.lift(self.entities.weight)
        return table

    def forward(self, batch: Tensor, negatives: Tensor, known: KnownBits | None) -> Tensor:
        """The loss of a batch [4, B] (head, relation, tail, query number) against negatives [X] or [B, X]."""
        (heads, relations, tails, queries), recipe = batch, self.recipe
        relation = self.relations(relations)
        if negatives.dim() == 1:
            touched = torch.cat([heads, tails, negatives])
            entity, *rows = self.lift(self.entities(touched)).split([len(heads), len(tails), len(negatives)])
            bias = None if self.bias is None else self.bias.index_select(0, touched[len(heads) :])
            logits = shared_logits(self.encode(entity, relation), rows[0], rows[1], bias)
        else:
            # One dense product and a gather beat a batched product with [B, X, d] gathered rows.
            table = self.table()
            entity, rows = F.embedding(heads, table), [F.embedding(tails, table)] if recipe.n3 else []
            query = self.encode(entity, relation)
            logits = scores(query, table, self.bias).gather(1, torch.cat([tails[:, None], negatives], 1))
        masked = negatives == tails[:, None] if known is None else known(queries, negatives)
        loss = sampled_loss(logits, masked, self.entities.num_embeddings, recipe.loss, recipe.label_smoothing)
        if recipe.n3:
            loss = loss + recipe.n3 / len(heads) * sum(
                self.cubed_norm(each) for each in (entity, relation, rows[0])
            )
        return loss


class DistMult(Model):
    def encode(self, entity: Tensor, relation: Tensor) -> Query:
        return Query(self.dropout(entity * relation))


class ComplEx(Model):
    entity_parts = relation_parts = 2

    def encode(self, entity: Tensor, relation: Tensor) -> Query:
        (a, b), (c, d) = entity.chunk(2, 1), relation.chunk(2, 1)
        return Query(self.dropout(torch.cat([a * c - b * d, a * d + b * c], 1)))

    def cubed_norm(self, vectors: Tensor) -> Tensor:
        real, imaginary = vectors.chunk(2, 1)
        squares = torch.addcmul(real * real, imaginary, imaginary)
        return (squares * (squares + 1e-12).sqrt()).sum()


class TransE(Model):
    def encode(self, entity: Tensor, relation: Tensor) -> Query:
        return Query(self.dropout(entity + relation), self.recipe.margin, l1=self.recipe.distance == "l1")


class TransH(Model):
    relation_parts = 2

    def encode(self, entity: Tensor, relation: Tensor) -> Query:
        assert self.recipe.distance == "l2", "an L1 distance on a hyperplane has no stock call"
        shift, w = relation.chunk(2, 1)
        w = F.normalize(w)
        return Query(
            self.dropout(entity - (entity * w).sum(1, keepdim=True) * w + shift), self.recipe.margin, w
        )


class SDFormer(Model):
    def __init__(self, recipe: Recipe, entities: int, relations: int) -> None:
        super().__init__(recipe, entities, relations)
        self.attention = TokenAttention(recipe)
        self.conv = MultiscaleConv(recipe)
        self.projection = projection(self.conv.features, recipe)
        self.bias = nn.Parameter(torch.zeros(entities))

    def encode(self, entity: Tensor, relation: Tensor) -> Query:
        return Query(self.projection(self.conv(self.attention(entity, relation))))


MODELS = {model.__name__.lower(): model for model in (SDFormer, TransE, TransH, DistMult, ComplEx)}
