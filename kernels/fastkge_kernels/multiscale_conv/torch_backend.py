"""The multi-scale convolution for CPUs, which touches the large tensor as seldom as it can.

A map is `W·p` for a patch p, so its batch mean and variance follow from the mean m and covariance C of the
patches: `W·m` and `W·C·W`. Batch norm then folds into the filters, and its backward pass into a linear
function of the small image. Here p ends in a 1, and a matrix of filters in a row of biases.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from fastkge_kernels.backend import Precision, product_dtype
from fastkge_kernels.batch_norm import EPS, BatchNorm
from fastkge_kernels.dropout import DropoutMask
from fastkge_kernels.multiscale_conv import reference, strips
from fastkge_kernels.multiscale_conv.layout import ConvLayout, Scale
from fastkge_kernels.onednn import linear

_CHUNK_CELLS = 1 << 16  # so many cells' maps stay in cache


def multiscale_conv(
    tokens: Tensor,
    weight: Tensor,
    image_norm: BatchNorm,
    map_norm: BatchNorm,
    layout: ConvLayout,
    training: bool,
    image_dropout: DropoutMask | None,
    map_dropout: DropoutMask | None,
    precision: Precision,
) -> Tensor:
    if tokens.device.type != "cpu" or torch.compiler.is_compiling():
        # Compilers, exporters and other devices' libraries do best with the stock operators.
        return reference.multiscale_conv(
            tokens, weight, image_norm, map_norm, layout, training, image_dropout, map_dropout, precision
        )
    with torch.autocast("cpu", enabled=False):
        image = image_norm.apply(reference.splice(tokens.to(weight.dtype), layout), training).float()
        if image_dropout is not None:
            image = image_dropout.apply(image)
        features: Tensor = _Convolutions.apply(
            image, weight.float(), map_norm.weight.float(), map_norm.bias.float(),
            map_norm, layout, training, map_dropout, product_dtype(precision),
        )  # fmt: skip
    return features


class _Convolutions(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, image: Tensor, weight: Tensor, gamma: Tensor, beta: Tensor,
        norm: BatchNorm, layout: ConvLayout, training: bool, dropout: DropoutMask | None, dtype: torch.dtype,
    ) -> Tensor:  # fmt: skip
        # Centring keeps E[ppᵀ] − mmᵀ free of cancellation. The batch mean absorbs the shift.
        centre = image.mean((0, 2, 3)) if training else image.new_zeros(layout.channels)
        image = torch.stack((image - centre[:, None, None]).to(dtype).unbind(1), dim=-1)  # channels last
        step = max(1, _CHUNK_CELLS // (2 * layout.dim))
        ctx.chunks = [slice(first, first + step) for first in range(0, len(image), step)]
        ctx.layout, ctx.training, ctx.folded = layout, training, []
        ctx.dropout_scale = 1.0 if dropout is None else dropout.scale
        features = image.new_empty(len(image), layout.features)
        for scale in layout.scales:
            gram = strips.patch_gram(image, ctx.chunks, layout, scale) if training else None
            count = len(image) * scale.positions
            folded = _fold_norm(weight[scale.taps], gram, count, centre, norm.select(scale.maps))
            ctx.folded.append(folded)
            filters = _affine(folded.filters, gamma[scale.maps], beta[scale.maps]) * ctx.dropout_scale
            kernels, bias = _kernels(filters[:-1].to(dtype), scale), filters[-1].to(dtype)
            for chunk in ctx.chunks:
                maps = (
                    F.conv2d(image[chunk].permute(0, 3, 1, 2), kernels, bias).permute(0, 2, 3, 1).flatten(2)
                )
                out = features[chunk, scale.features].view_as(maps)
                if dropout is None:
                    torch.clamp_min(maps, 0, out=out)
                else:
                    # Repeated along a row, or the inner loop would be shorter than a vector.
                    keep = dropout.keep[chunk, None, scale.maps].to(dtype).repeat(1, 1, scale.out_width)
                    torch.mul(maps.relu_(), keep, out=out)
        ctx.save_for_backward(image, weight, gamma, features)
        return features

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_features: Tensor) -> tuple[Tensor | None, ...]:
        image, weight, gamma, features = ctx.saved_tensors
        layout = ctx.layout
        grad_image = weight.new_zeros(image.shape)
        grad_weight, grad_gamma, grad_beta = map(torch.empty_like, (weight, gamma, gamma))
        for scale, folded in zip(layout.scales, ctx.folded, strict=True):
            gain = gamma[scale.maps] * folded.rstd
            filters = weight[scale.taps] * gain
            banded = strips.banded((filters * ctx.dropout_scale).to(image.dtype), layout, scale)
            sums = torch.zeros_like(folded.filters)  # Σ pgᵀ, for the gradient g before the ReLU
            for chunk in ctx.chunks:
                # A dropped map is zero, so the ReLU's mask covers dropout too.
                grad = torch.ops.aten.threshold_backward(
                    grad_features[chunk, scale.features], features[chunk, scale.features], 0
                )
                sums.add_(_patch_sums(image[chunk], grad, scale), alpha=ctx.dropout_scale)
                strips.add_to(grad_image[chunk], linear(grad.reshape(-1, banded.shape[1]), banded), scale)
            grad_gamma[scale.maps], grad_beta[scale.maps] = (folded.filters * sums).sum(0), sums[-1]
            if ctx.training:
                # Batch norm adds −(Σg + x Σgx) / count to g, which is linear in the patch, as x is.
                correction = _affine(folded.filters, grad_gamma[scale.maps], sums[-1]) / -folded.gram[-1, -1]
                sums += folded.gram @ correction
                matrix, bias = (
                    x.to(image.dtype) for x in strips.patch_map(filters @ correction.T, layout, scale)
                )
                for chunk in ctx.chunks:
                    strips.add_to(
                        grad_image[chunk], linear(strips.cut(image[chunk], scale), matrix, bias), scale
                    )
            grad_weight[scale.taps] = sums[:-1] * gain
        grad_image = torch.stack(grad_image.unbind(-1), dim=1)
        if ctx.training:
            # The gradient of the centring. It removes rounding errors that add up in the image's bias.
            grad_image -= grad_image.mean((0, 2, 3), keepdim=True)
        return grad_image, grad_weight, grad_gamma, grad_beta, *[None] * 5


class _Folded(NamedTuple):
    filters: Tensor  # [taps + 1, filters], which give the standardised maps
    rstd: Tensor  # [filters]
    gram: Tensor | None  # in training


def _fold_norm(weight: Tensor, gram: Tensor | None, count: int, centre: Tensor, norm: BatchNorm) -> _Folded:
    """Fold the statistics of the batch, from its `gram`, or else the running ones, into the filters."""
    mean, variance = norm.running_mean.float(), norm.running_var.float()
    if gram is not None:
        moments = gram / count
        patch_mean = moments[-1, :-1]
        covariance = moments[:-1, :-1] - patch_mean.outer(patch_mean)
        mean, variance = patch_mean @ weight, (covariance @ weight * weight).sum(0).clamp_min(0)
        norm.track(mean + centre @ weight.unflatten(0, (len(centre), -1)).sum(1), variance, count)
    rstd = (variance + EPS).rsqrt()
    return _Folded(torch.cat([weight, -mean[None]]) * rstd, rstd, gram)


def _affine(filters: Tensor, gain: Tensor, shift: Tensor) -> Tensor:
    """The filters whose maps are `maps · gain + shift`."""
    filters = filters * gain
    filters[-1] += shift
    return filters


def _kernels(filters: Tensor, scale: Scale) -> Tensor:
    """[taps, filters] as `conv2d` takes them. Channels last asks for maps in that order too."""
    kernels: Tensor = filters.T.unflatten(1, (-1, scale.height, scale.width))
    return kernels.clone(memory_format=torch.channels_last)


def _patch_sums(image: Tensor, grad: Tensor, scale: Scale) -> Tensor:
    """Σ pgᵀ [taps + 1, filters], for `grad` [B, positions × filters]."""
    grad = grad.unflatten(1, (scale.out_height, scale.out_width, -1)).permute(0, 3, 1, 2)
    kernels = image.new_empty(grad.shape[1], scale.height, scale.width, image.shape[-1]).permute(0, 3, 1, 2)
    _, grad_kernels, grad_bias = torch.ops.aten.convolution_backward(
        grad, image.permute(0, 3, 1, 2), kernels, [len(kernels)], [1, 1], [0, 0], [1, 1], False, [0, 0], 1,
        [False, True, True],
    )  # fmt: skip
    return torch.cat([grad_kernels.flatten(1).T, grad_bias[None]])
