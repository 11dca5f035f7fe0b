"""`token_attention` in PyTorch, arranged for short sequences on a CPU."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastkge_kernels import onednn
from fastkge_kernels.backend import Precision, product_dtype
from fastkge_kernels.dropout import DropoutMask
from fastkge_kernels.token_attention.weights import NORM_EPSILON, AttentionWeights

# Residual-stream elements that go through the layers together on a CPU, so that temporaries stay in cache.
CHUNK_ELEMENTS = 1 << 18


class _Affine(NamedTuple):
    weight: Tensor
    bias: Tensor


class _Layer(NamedTuple):
    attention_norm: _Affine
    feed_forward_norm: _Affine
    qkv: _Affine
    out: _Affine
    up: _Affine
    down: _Affine


def token_attention(
    entity: Tensor,
    relation: Tensor,
    weights: AttentionWeights,
    tokens: int,
    heads: int,
    dropout: DropoutMask | None,
    precision: Precision,
) -> Tensor:
    with torch.autocast(entity.device.type, enabled=False):
        x = torch.stack([entity.float(), relation.float()], dim=1).unflatten(2, (tokens, -1))
        x = F.layer_norm(x, x.shape[-1:], eps=NORM_EPSILON)
        gain, bias = weights.token_norm_weight.float(), weights.token_norm_bias.float()
        x = torch.addcmul(bias[:, None], x, gain[:, None]).flatten(1, 2)
        layers = _unstack(weights, product_dtype(precision))

        samples = max(1, CHUNK_ELEMENTS // (2 * entity.shape[1]))
        if torch.compiler.is_compiling() or x.device.type != "cpu" or len(x) <= samples:
            return _run_layers(x, layers, heads, dropout)
        chunks = x.split(samples)
        masks: list[DropoutMask | None] = [None] * len(chunks)
        if dropout is not None:
            masks = [DropoutMask(keep, dropout.scale) for keep in dropout.keep.split(samples, dim=2)]
        return torch.cat([_run_layers(c, layers, heads, mask) for c, mask in zip(chunks, masks, strict=True)])


def _unstack(weights: AttentionWeights, dtype: torch.dtype) -> list[_Layer]:
    def unbind(weight: Tensor, bias: Tensor, dtype: torch.dtype) -> list[_Affine]:
        # Indexing instead would make autograd fill and add one whole stack for each layer.
        return [
            _Affine(*pair) for pair in zip(weight.to(dtype).unbind(), bias.to(dtype).unbind(), strict=True)
        ]

    norms = unbind(weights.norm_weight.flatten(0, 1), weights.norm_bias.flatten(0, 1), torch.float32)
    qkv = unbind(weights.qkv_weight, weights.qkv_bias, dtype)
    out = unbind(weights.out_weight, weights.out_bias, dtype)
    up = unbind(weights.up_weight, weights.up_bias, dtype)
    down = unbind(weights.down_weight, weights.down_bias, dtype)
    return [_Layer(*parts) for parts in zip(norms[::2], norms[1::2], qkv, out, up, down, strict=True)]


def _run_layers(tokens: Tensor, layers: list[_Layer], heads: int, dropout: DropoutMask | None) -> Tensor:
    length = tokens.shape[1]
    x = tokens.flatten(0, 1)
    for index, layer in enumerate(layers):
        qkv = _linear(_norm(x, layer.attention_norm), layer.qkv)
        x = _add_dropped(x, _linear(_attend(qkv, length, heads), layer.out), dropout, index, 0)
        hidden = F.gelu(_linear(_norm(x, layer.feed_forward_norm), layer.up))
        x = _add_dropped(x, _linear(hidden, layer.down), dropout, index, 1)
    return x.view_as(tokens)


def _norm(x: Tensor, norm: _Affine) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], *norm, eps=NORM_EPSILON)


def _linear(x: Tensor, linear: _Affine) -> Tensor:
    return onednn.linear(x.to(linear.weight.dtype), *linear)


def _attend(qkv: Tensor, length: int, heads: int) -> Tensor:
    """Plain batched products: at these lengths `scaled_dot_product_attention` is several times slower."""
    parts = qkv.unflatten(1, (3, heads, -1)).unflatten(0, (-1, length)).unbind(2)
    q, k, v = (part.transpose(1, 2).flatten(0, 1) for part in parts)
    # Keys go on the middle axis, since softmax does not vectorise along a last axis this short.
    probabilities = (torch.bmm(k, q.mT) * q.shape[2] ** -0.5).softmax(1)
    context = torch.bmm(probabilities.mT, v)
    return context.view(-1, heads, *v.shape[1:]).transpose(1, 2).flatten(2).flatten(0, 1)


def _add_dropped(x: Tensor, update: Tensor, dropout: DropoutMask | None, layer: int, block: int) -> Tensor:
    if dropout is None:
        return x + update
    # The cast from uint8 is vectorised, and that from bool is not.
    keep = dropout.keep[layer, block].view(torch.uint8).to(update.dtype)
    return x.add(update * keep.flatten(0, 1), alpha=dropout.scale)
