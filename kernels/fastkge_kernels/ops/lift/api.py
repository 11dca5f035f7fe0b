"""LiftNet: a small network, shared by all entities, that widens each one's narrow row."""

from collections.abc import Sequence

from torch import Tensor

from fastkge_kernels.common.backends import Backend, Precision, dispatch
from fastkge_kernels.common.checks import check_ids, check_tensor
from fastkge_kernels.common.operator import Operator
from fastkge_kernels.ops.lift import reference
from fastkge_kernels.ops.lift.plan import LiftPlan
from fastkge_kernels.ops.lift.problem import Problem

_OPERATOR = Operator(Problem, differentiable=2, saves_results=True, reference=reference.lift)
_BACKENDS = {**_OPERATOR.on("triton", "cpu"), "torch": reference.lift, "reference": reference.lift}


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
    device, layers = rows.device, plan.layers
    if rows.ndim != 2 or rows.shape[1] != plan.input_width:
        raise ValueError(f"rows must be [N, {plan.input_width}], not {list(rows.shape)}")
    if len(weights) != len(layers):
        raise ValueError(f"the plan needs weights for {len(layers)} layers, not {len(weights)}")
    check_tensor("rows", rows, rows.shape, device)
    for index, (weight, layer) in enumerate(zip(weights, layers, strict=True)):
        check_tensor(f"weights[{index}]", weight, layer.weight_shape, device)
    check_ids("ids", ids, device)
    problem = Problem(rows, list(weights), ids, list(plan.channels), list(plan.sides), precision)
    lifted: Tensor = dispatch("lift", _BACKENDS, backend, device, precision)(problem)
    return lifted
