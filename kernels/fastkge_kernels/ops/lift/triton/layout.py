"""Where the Triton backend keeps each layer's dense map and each hidden activation."""

from torch import Tensor

from fastkge_kernels.ops.lift.plan import LiftPlan


def padded(width: int) -> int:
    """Widths are stored in multiples of 16, which keeps every row aligned for vector loads."""
    return -(-width // 16) * 16


def map_sizes(plan: LiftPlan) -> list[int]:
    """The `[padded out_width, padded in_width]` maps lie end to end in one buffer, zero in the padding."""
    return [padded(layer.out_width) * padded(layer.in_width) for layer in plan.layers]


def hidden_widths(plan: LiftPlan) -> list[int]:
    """The hidden activations lie side by side in one `[M, sum of these]` matrix."""
    return [padded(layer.out_width) for layer in plan.layers[:-1]]


def split_maps(maps: Tensor, plan: LiftPlan) -> list[Tensor]:
    """Each layer's view of a `[..., all maps]` buffer."""
    parts = zip(maps.split(map_sizes(plan), -1), plan.layers, strict=True)
    return [part.unflatten(-1, (padded(layer.out_width), -1)) for part, layer in parts]


def split_hidden(hidden: Tensor, plan: LiftPlan) -> list[Tensor]:
    widths = hidden_widths(plan)
    return [hidden.narrow(1, sum(widths[:i]), layer.out_width) for i, layer in enumerate(plan.layers[:-1])]
