"""LiftNet: a small network, shared by all entities, that widens each one's narrow row."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastkge_kernels.backend import Backend, Precision, product_dtype, resolve_backend
from fastkge_kernels.lift import reference, torch_backend, triton_backend
from fastkge_kernels.lift.plan import LiftPlan, init_lift_weights, plan_lift

__all__ = ["LiftPlan", "init_lift_weights", "lift", "plan_lift"]


def lift(
    rows: Tensor,
    weights: Sequence[Tensor],
    plan: LiftPlan,
    ids: Tensor | None = None,
    *,
    backend: Backend = "auto",
    precision: Precision = "fp32",
) -> Tensor:
    """`x ← tanh(conv_transpose2d(x, weight))` for each layer in turn, from `x = rows[ids]`.

    rows     [N, plan.input_width]
    weights  one `[in, out, k, k]` tensor a layer, as `init_lift_weights` makes them
    ids      int64 [M], which may repeat; None lifts every row

    Returns float32 [M or N, plan.output_width], differentiable in `rows` and `weights`.
    """
    weights = list(weights)
    _check(rows, weights, plan, ids)
    dtype = product_dtype(precision)
    backend = resolve_backend(backend, rows.device)
    if backend == "reference":
        kept = torch.promote_types(rows.dtype, torch.float32)
        return reference.lift(rows.to(kept), [weight.to(kept) for weight in weights], plan, ids, precision)
    run = triton_backend.lift if backend == "triton" else torch_backend.lift
    return run(rows, [weight.float() for weight in weights], plan, ids, dtype)


def _check(rows: Tensor, weights: list[Tensor], plan: LiftPlan, ids: Tensor | None) -> None:
    if rows.ndim != 2 or rows.shape[1] != plan.input_width:
        raise ValueError(f"rows must be [N, {plan.input_width}], not {list(rows.shape)}")
    shapes, expected = [tuple(w.shape) for w in weights], [layer.weight_shape for layer in plan.layers]
    if shapes != expected:
        raise ValueError(f"the plan needs weights of shapes {expected}, not {shapes}")
    if not all(tensor.is_floating_point() for tensor in (rows, *weights)):
        raise ValueError("rows and weights must be floating point")
    if ids is not None and (ids.ndim != 1 or ids.dtype != torch.int64):
        raise ValueError(f"ids must be int64 [M], not {ids.dtype} {list(ids.shape)}")
    if any(tensor is not None and tensor.device != rows.device for tensor in (*weights, ids)):
        raise ValueError(f"weights and ids must be on {rows.device}, where the rows are")
