"""SDFormer's deep interaction, from attended tokens to the features that the projection takes."""

import torch
from torch import Tensor

from fastkge_kernels.common.backends import Backend, Precision, dispatch
from fastkge_kernels.common.batch_norm import BatchNorm, check_norm
from fastkge_kernels.common.checks import check_tensor
from fastkge_kernels.common.dropout import DropoutMask, unpack_dropout
from fastkge_kernels.common.operator import Operator
from fastkge_kernels.ops.multiscale_conv import reference
from fastkge_kernels.ops.multiscale_conv.layout import ConvLayout
from fastkge_kernels.ops.multiscale_conv.problem import Problem, sizes_of

_RUNNING = ("image_mean", "image_variance", "map_mean", "map_variance")
_BACKENDS = {
    **Operator(Problem, differentiable=6, updates=_RUNNING).on("triton", "cpu"),
    "torch": reference.multiscale_conv,
    "reference": reference.multiscale_conv,
}


def init_conv_weight(layout: ConvLayout) -> Tensor:
    """The filters of all kernel sizes, packed as [taps, filters] and initialised as `nn.Conv2d` does."""
    fan_ins = [layout.channels * height * width for height, width in layout.kernel_sizes]
    return torch.cat([torch.empty(n, layout.filters).uniform_(-(n**-0.5), n**-0.5) for n in fan_ins])


def multiscale_conv(
    tokens: Tensor,
    weight: Tensor,
    image_norm: BatchNorm,
    map_norm: BatchNorm,
    layout: ConvLayout,
    *,
    training: bool,
    image_dropout: DropoutMask | None = None,
    map_dropout: DropoutMask | None = None,
    backend: Backend = "auto",
    precision: Precision = "fp32",
) -> Tensor:
    """`map_dropout(relu(map_norm(conv(image_dropout(image_norm(splice(tokens)))))))` for each kernel size.

    Args:
        tokens: [B, 2t, d/t], the entity's t tokens and then the relation's.
        weight: [taps, filters], from `init_conv_weight`.
        image_norm: over [channels].
        map_norm: over [maps], ordered (kernel size, filter).
        training: normalise by the batch's statistics, and update the running ones.
        image_dropout: keeps [B, channels, height, width].
        map_dropout: keeps [B, maps].

    Returns:
        [B, features], ordered (kernel size, row, column, filter), in the dtype of `precision`.
    """
    device, batch = tokens.device, tokens.shape[0] if tokens.ndim else 0
    run = dispatch("multiscale_conv", _BACKENDS, backend, device, precision)
    (image_keep, image_scale), (map_keep, map_scale) = map(unpack_dropout, (image_dropout, map_dropout))
    check_tensor("tokens", tokens, (batch, 2 * layout.tokens, layout.dim // layout.tokens), device)
    check_tensor("weight", weight, (layout.taps, layout.filters), device)
    check_norm("image_norm", image_norm, layout.channels, device)
    check_norm("map_norm", map_norm, layout.maps, device)
    image_shape = batch, layout.channels, layout.height, layout.width
    check_tensor("image_dropout", image_keep, image_shape, device, torch.bool)
    check_tensor("map_dropout", map_keep, (batch, layout.maps), device, torch.bool)
    if training and batch == 1 and any(scale.positions == 1 for scale in layout.scales):
        raise ValueError("batch norm needs more than one value a map in training: use a batch of at least 2")
    problem = Problem(
        tokens, weight, image_norm.weight, image_norm.bias, map_norm.weight, map_norm.bias,
        image_norm.running_mean, image_norm.running_var, map_norm.running_mean, map_norm.running_var,
        image_keep, map_keep, image_scale, map_scale, layout.splicing, sizes_of(layout), training, precision,
    )  # fmt: skip
    # An empty batch has no statistics and nothing to compute: stock PyTorch gives the shapes.
    features: Tensor = reference.multiscale_conv(problem) if batch == 0 else run(problem)
    return features
