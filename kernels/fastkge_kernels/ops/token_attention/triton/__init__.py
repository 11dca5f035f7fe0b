"""`token_attention` on Triton kernels: two launches forward, and up to four backward."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastkge_kernels.common import private
from fastkge_kernels.common.backends import product_dtype
from fastkge_kernels.common.operator import Gradients
from fastkge_kernels.ops.token_attention.problem import Problem
from fastkge_kernels.ops.token_attention.triton.activations import Activations, empty_activations
from fastkge_kernels.ops.token_attention.triton.backward_pass import run_backward
from fastkge_kernels.ops.token_attention.triton.forward_pass import run_forward
from fastkge_kernels.ops.token_attention.triton.linear_gradients import linear_gradients
from fastkge_kernels.ops.token_attention.triton.plan import make_plan
from fastkge_kernels.ops.token_attention.weights import AttentionWeights

MAX_TOKENS = 16
MAX_WIDTH = 512
_MATRICES = ("qkv_weight", "out_weight", "up_weight", "down_weight")


def allocate(problem: Problem, saving: bool) -> list[Tensor]:
    """The output, the four matrices in the product's dtype, and the `Activations`."""
    entity, tokens, dtype = problem.entity, problem.tokens, product_dtype(problem.precision)
    batch, width, given = entity.shape[0], entity.shape[1] // tokens, AttentionWeights(*problem.weights)
    if tokens > MAX_TOKENS or width > MAX_WIDTH:
        raise ValueError(
            f"the triton backend takes at most {MAX_TOKENS} tokens of width at most {MAX_WIDTH}, "
            f"not {tokens} of width {width}: use the torch backend"
        )
    return [
        entity.new_empty((batch, 2 * tokens, width), dtype=torch.float32),
        *(entity.new_empty(getattr(given, name).shape, dtype=dtype) for name in _MATRICES),
        *empty_activations(batch * 2 * tokens, given.up_weight, dtype, saving),
    ]


def forward(problem: Problem, outputs: list[Tensor], saving: bool) -> None:
    entity, relation, weights, keep, scale, tokens, heads, _ = problem
    matrices, activations = outputs[1:5], Activations(*outputs[5:])
    # Every program reads every matrix, so rounding them first halves the kernel's reads.
    private.copy_all(matrices, [getattr(AttentionWeights(*weights), name) for name in _MATRICES])
    run_forward(
        entity.contiguous(), relation.contiguous(), _kernel_weights(weights, matrices), keep, scale,
        activations, outputs[0], saving, make_plan(len(entity), tokens, heads, matrices[2]),
    )  # fmt: skip


def backward(problem: Problem, grads: list[Tensor], saved: list[Tensor]) -> Gradients:
    entity, relation, weights, keep, scale, tokens, heads, _ = problem
    matrices, activations = saved[:4], Activations(*saved[4:])
    plan = make_plan(len(entity), tokens, heads, matrices[2])
    d = run_backward(
        grads[0].contiguous(), entity.contiguous(), relation.contiguous(),
        _kernel_weights(weights, matrices), keep, scale, activations, plan,
    )  # fmt: skip
    norms, linears = d.norms.sum(0), linear_gradients(activations, d, plan)
    parts = [*norms[:, :2], *norms[:, 2:], *linears.split([weight.numel() for weight in weights[4:]])]
    return [d.entity, d.relation, *(part.view(each.shape) for part, each in zip(parts, weights, strict=True))]


def _kernel_weights(weights: Sequence[Tensor], matrices: Sequence[Tensor]) -> AttentionWeights:
    rounded = AttentionWeights(*weights)._replace(**dict(zip(_MATRICES, matrices, strict=True)))
    return AttentionWeights(*(weight.contiguous() for weight in rounded))
