"""SDFormer's deep interaction, from attended tokens to the features that the projection takes."""

import torch
from torch import Tensor

from fastkge_kernels.backend import Backend, Precision, product_dtype, resolve_backend
from fastkge_kernels.batch_norm import BatchNorm, check_inputs
from fastkge_kernels.dropout import DropoutMask
from fastkge_kernels.multiscale_conv import reference, torch_backend, triton_backend
from fastkge_kernels.multiscale_conv.layout import ConvLayout, Splicing

__all__ = ["ConvLayout", "Splicing", "init_conv_weight", "multiscale_conv"]

_BACKENDS = {"reference": reference, "torch": torch_backend, "triton": triton_backend}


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
    product_dtype(precision)
    backend = resolve_backend(backend, tokens.device)
    batch = tokens.shape[0] if tokens.ndim else 0
    check_inputs(
        tokens.device,
        tokens=(tokens, (batch, 2 * layout.tokens, layout.dim // layout.tokens)),
        weight=(weight, (layout.taps, layout.filters)),
        image_norm=(image_norm, (layout.channels,)),
        map_norm=(map_norm, (layout.maps,)),
        image_dropout=(image_dropout, (batch, layout.channels, layout.height, layout.width)),
        map_dropout=(map_dropout, (batch, layout.maps)),
    )
    if training and batch == 1 and any(scale.positions == 1 for scale in layout.scales):
        raise ValueError("batch norm needs more than one value a map in training: use a batch of at least 2")
    # An empty batch has no statistics and nothing to compute: stock PyTorch gives the shapes.
    features: Tensor = _BACKENDS["reference" if batch == 0 else backend].multiscale_conv(
        tokens, weight, image_norm, map_norm, layout, training, image_dropout, map_dropout, precision
    )
    return features
