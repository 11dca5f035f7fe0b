"""`token_attention` on Triton kernels, as operators that autograd and torch.compile know."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastkge_kernels.backend import Precision, product_dtype
from fastkge_kernels.dropout import DropoutMask
from fastkge_kernels.token_attention.activations import Activations, empty_activations
from fastkge_kernels.token_attention.weights import AttentionWeights, linear_shapes

MAX_TOKENS = 16
MAX_WIDTH = 512
_MATRICES = ("qkv_weight", "out_weight", "up_weight", "down_weight")


def token_attention(
    entity: Tensor,
    relation: Tensor,
    weights: AttentionWeights,
    tokens: int,
    heads: int,
    dropout: DropoutMask | None,
    precision: Precision,
) -> Tensor:
    width = entity.shape[1] // tokens
    if tokens > MAX_TOKENS or width > MAX_WIDTH:
        raise ValueError(
            f"the triton backend takes at most {MAX_TOKENS} tokens of width at most {MAX_WIDTH}, "
            f"not {tokens} of width {width}: use the torch backend"
        )
    keep, scale = (None, 1.0) if dropout is None else (dropout.keep, dropout.scale)
    training = torch.is_grad_enabled() and any(x.requires_grad for x in (entity, relation, *weights))
    outputs: list[Tensor] = _forward(
        entity, relation, list(weights), keep, scale, tokens, heads, product_dtype(precision), training
    )
    return outputs[0]


@torch.library.custom_op("fastkge::token_attention", mutates_args=())
def _forward(
    entity: Tensor,
    relation: Tensor,
    weights: list[Tensor],
    keep: Tensor | None,
    scale: float,
    tokens: int,
    heads: int,
    dtype: torch.dtype,
    training: bool,
) -> list[Tensor]:
    """The output, then what backward needs: the four matrices in `dtype`, and the `Activations`."""
    from fastkge_kernels.token_attention.kernels.forward import run_forward
    from fastkge_kernels.token_attention.kernels.plan import make_plan

    outputs = _empty_outputs(entity, weights, tokens, dtype, training)
    output, *saved = outputs
    matrices, activations = saved[:4], Activations(*saved[4:])
    given = AttentionWeights(*weights)
    # Every program reads every matrix, so rounding them first halves the kernel's reads.
    torch._foreach_copy_(matrices, [getattr(given, name) for name in _MATRICES])
    run_forward(
        entity.contiguous(),
        relation.contiguous(),
        _kernel_weights(weights, matrices),
        None if keep is None else keep.contiguous(),
        scale,
        activations,
        output,
        training,
        make_plan(len(entity), tokens, heads, matrices[2]),
    )
    return outputs


@_forward.register_fake
def _fake_forward(entity: Tensor, relation: Tensor, weights: list[Tensor], *settings: Any) -> list[Tensor]:
    _keep, _scale, tokens, _heads, dtype, training = settings
    return _empty_outputs(entity, weights, tokens, dtype, training)


def _empty_outputs(
    entity: Tensor, weights: list[Tensor], tokens: int, dtype: torch.dtype, training: bool
) -> list[Tensor]:
    batch, dim = entity.shape
    given = AttentionWeights(*weights)
    return [
        entity.new_empty((batch, 2 * tokens, dim // tokens), dtype=torch.float32),
        *(entity.new_empty(getattr(given, name).shape, dtype=dtype) for name in _MATRICES),
        *empty_activations(batch * 2 * tokens, given.up_weight, dtype, training),
    ]


@torch.library.custom_op("fastkge::token_attention_backward", mutates_args=())
def _backward(
    d_output: Tensor,
    entity: Tensor,
    relation: Tensor,
    weights: list[Tensor],
    saved: list[Tensor],
    keep: Tensor | None,
    scale: float,
    tokens: int,
    heads: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of `entity` and `relation`, of all norms, and of all linear maps."""
    from fastkge_kernels.token_attention.kernels.backward import run_backward
    from fastkge_kernels.token_attention.kernels.linear_gradients import linear_gradients
    from fastkge_kernels.token_attention.kernels.plan import make_plan

    matrices, activations = saved[:4], Activations(*saved[4:])
    plan = make_plan(len(entity), tokens, heads, matrices[2])
    d = run_backward(
        d_output.contiguous(),
        entity.contiguous(),
        relation.contiguous(),
        _kernel_weights(weights, matrices),
        None if keep is None else keep.contiguous(),
        scale,
        activations,
        plan,
    )
    return d.entity, d.relation, d.norms.sum(0), linear_gradients(activations, d, plan)


@_backward.register_fake
def _empty_gradients(
    d_output: Tensor, entity: Tensor, relation: Tensor, weights: list[Tensor], *_: object
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    layers, hidden, width = AttentionWeights(*weights).up_weight.shape
    return (
        entity.new_empty(entity.shape),
        relation.new_empty(relation.shape),
        entity.new_empty((2, 2 + 2 * layers, width), dtype=torch.float32),
        entity.new_empty(sum(map(math.prod, linear_shapes(width, hidden, layers))), dtype=torch.float32),
    )


def _kernel_weights(weights: Sequence[Tensor], matrices: Sequence[Tensor]) -> AttentionWeights:
    rounded = AttentionWeights(*weights)._replace(**dict(zip(_MATRICES, matrices, strict=True)))
    return AttentionWeights(*(weight.contiguous() for weight in rounded))


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    entity, relation, weights, keep, *ctx.settings, _, _ = inputs
    ctx.save_for_backward(entity, relation, keep, *weights, *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)  # or each saved output would get a gradient of zeros


def _differentiate(ctx: Any, d_outputs: list[Tensor | None]) -> tuple[Any, ...]:
    entity, relation, keep, *rest = ctx.saved_tensors
    fields = len(AttentionWeights._fields)
    weights, saved = rest[:fields], rest[fields:]
    if d_outputs[0] is None:
        return None, None, [None] * fields, *[None] * 6
    d_entity, d_relation, d_norms, d_linears = _backward(
        d_outputs[0], entity, relation, weights, saved, keep, *ctx.settings
    )
    parts = [*d_norms[:, :2], *d_norms[:, 2:], *d_linears.split([weight.numel() for weight in weights[4:]])]
    d_weights = [part.view(weight.shape) for part, weight in zip(parts, weights, strict=True)]
    return d_entity, d_relation, d_weights, *[None] * 6


_forward.register_autograd(_differentiate, setup_context=_save)
