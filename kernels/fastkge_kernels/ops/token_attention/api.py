"""SDFormer's shallow interaction: self-attention among the tokens of an entity and a relation."""

import torch
from torch import Tensor

from fastkge_kernels.common.backends import Backend, Precision, dispatch
from fastkge_kernels.common.checks import check_tensor
from fastkge_kernels.common.dropout import DropoutMask, unpack_dropout
from fastkge_kernels.common.operator import Operator
from fastkge_kernels.ops.token_attention import reference
from fastkge_kernels.ops.token_attention.problem import Problem
from fastkge_kernels.ops.token_attention.weights import AttentionWeights, weight_shapes

_BACKENDS = {
    **Operator(Problem, differentiable=3, reference=reference.token_attention).on("triton", "cpu"),
    "torch": reference.token_attention,
    "reference": reference.token_attention,
}


def token_attention(
    entity: Tensor,
    relation: Tensor,
    weights: AttentionWeights,
    *,
    tokens: int,
    heads: int,
    dropout: DropoutMask | None = None,
    backend: Backend = "auto",
    precision: Precision = "fp32",
) -> Tensor:
    """Split `entity` and `relation` [B, d] into tokens of width d / tokens, which attend to each other.

        x = [LayerNorm(entity tokens); LayerNorm(relation tokens)]
        for each layer:
            x = x + dropout(out(attention(qkv(LayerNorm(x)))))
            x = x + dropout(down(GELU(up(LayerNorm(x)))))

    `dropout.keep` is bool [layers, 2, B, 2 * tokens, width]. Returns x, float32 [B, 2 * tokens, width].
    """
    problem = Problem(entity, relation, list(weights), *unpack_dropout(dropout), tokens, heads, precision)
    _check(entity, relation, weights, tokens, heads, problem.keep)
    x: Tensor = dispatch("token_attention", _BACKENDS, backend, entity.device, precision)(problem)
    return x


def _check(
    entity: Tensor, relation: Tensor, weights: AttentionWeights, tokens: int, heads: int, keep: Tensor | None
) -> None:
    if entity.ndim != 2 or entity.shape != relation.shape:
        raise ValueError(
            f"entity and relation must both be [B, d], not {list(entity.shape)} and {list(relation.shape)}"
        )
    batch, dim = entity.shape
    if not 1 <= tokens <= dim or dim % tokens:
        raise ValueError(f"tokens must divide the embedding width {dim}, and {tokens} does not")
    width = dim // tokens
    if heads < 1 or width % heads:
        raise ValueError(f"heads must divide the token width {width}, and {heads} does not")
    if weights.up_weight.ndim != 3 or weights.up_weight.shape[1] < 1:
        raise ValueError(f"up_weight must be [layers, hidden, width], not {list(weights.up_weight.shape)}")
    layers, hidden, _ = weights.up_weight.shape
    device = entity.device
    check_tensor("entity", entity, (batch, dim), device)
    check_tensor("relation", relation, (batch, dim), device)
    shapes = weight_shapes(width, hidden, layers)
    for name, weight, shape in zip(AttentionWeights._fields, weights, shapes, strict=True):
        check_tensor(name, weight, shape, device)
    check_tensor("dropout", keep, (layers, 2, batch, 2 * tokens, width), device, torch.bool)
