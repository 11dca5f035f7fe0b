"""SDFormer's shallow interaction: self-attention among the tokens of an entity and a relation."""

import torch
from torch import Tensor

from fastkge_kernels.backend import Backend, Precision, product_dtype, resolve_backend
from fastkge_kernels.dropout import DropoutMask
from fastkge_kernels.token_attention import reference, torch_backend, triton_backend
from fastkge_kernels.token_attention.weights import AttentionWeights, init_attention_weights, weight_shapes

__all__ = ["AttentionWeights", "init_attention_weights", "token_attention"]

_BACKENDS = {
    "reference": reference.token_attention,
    "torch": torch_backend.token_attention,
    "triton": triton_backend.token_attention,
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
    _check(entity, relation, weights, tokens, heads, dropout)
    product_dtype(precision)
    backend = resolve_backend(backend, entity.device)
    return _BACKENDS[backend](entity, relation, weights, tokens, heads, dropout, precision)


def _check(
    entity: Tensor,
    relation: Tensor,
    weights: AttentionWeights,
    tokens: int,
    heads: int,
    dropout: DropoutMask | None,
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
    tensors = dict(zip(AttentionWeights._fields, weights, strict=True))
    for (name, weight), shape in zip(tensors.items(), weight_shapes(width, hidden, layers), strict=True):
        if weight.shape != shape:
            raise ValueError(
                f"{name} must be {list(shape)} for tokens of width {width}, not {list(weight.shape)}"
            )
    tensors |= {"entity": entity, "relation": relation}
    for name, tensor in tensors.items():
        if not tensor.is_floating_point():
            raise TypeError(f"{name} must be floating point, not {tensor.dtype}")
    if dropout is not None:
        keep = tensors["dropout.keep"] = dropout.keep
        if keep.dtype != torch.bool:
            raise TypeError(f"dropout.keep must be bool, not {keep.dtype}")
        if keep.shape != (shape := (layers, 2, batch, 2 * tokens, width)):
            raise ValueError(f"dropout.keep must be {list(shape)}, not {list(keep.shape)}")
    for name, tensor in tensors.items():
        if tensor.device != entity.device:
            raise ValueError(f"{name} is on {tensor.device}, but entity is on {entity.device}")
