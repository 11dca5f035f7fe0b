"""The multi-scale convolution on Triton kernels: five launches each way.

`register_autograd` refuses an operator that mutates its inputs, as this one does the running statistics,
so an `autograd.Function` joins the two operators.
"""

from typing import Any, cast

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fastkge_kernels.backend import Precision
from fastkge_kernels.batch_norm import BatchNorm, contiguous_norm, unpack_dropout
from fastkge_kernels.dropout import DropoutMask
from fastkge_kernels.multiscale_conv.layout import ConvLayout, Splicing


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
    image_keep, image_scale = unpack_dropout(image_dropout)
    map_keep, map_scale = unpack_dropout(map_dropout)
    settings = image_scale, map_scale, layout.splicing, _numbers(layout), training, precision == "bf16"
    features: Tensor = _MultiscaleConv.apply(
        settings, tokens.contiguous(), weight.contiguous(), *image_norm, *map_norm, image_keep, map_keep
    )
    return features


def _numbers(layout: ConvLayout) -> list[int]:
    """An operator takes no dataclass, so the layout crosses as its splicing and these."""
    sides = [side for size in layout.kernel_sizes for side in size]
    return [layout.dim, layout.tokens, layout.filters, layout.height, *sides]


def _layout(splicing: str, numbers: list[int]) -> ConvLayout:
    dim, tokens, filters, height, *sides = map(int, numbers)
    sizes = tuple(zip(sides[::2], sides[1::2], strict=True))
    return ConvLayout(dim, tokens, cast(Splicing, splicing), sizes, filters, height)


class _MultiscaleConv(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, settings: tuple[Any, ...], *inputs: Any) -> Tensor:
        tokens, weight, image_gamma, _, _, _, map_gamma, map_beta, _, _, *keeps = inputs
        features: Tensor
        features, *saved = _forward(*[x if x is None else x.detach() for x in inputs], *settings)
        ctx.settings = settings
        ctx.save_for_backward(tokens, weight, image_gamma, map_gamma, map_beta, *saved, *keeps)
        return features

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_features: Tensor) -> tuple[Tensor | None, ...]:
        grads = _backward(grad_features, *ctx.saved_tensors, *ctx.settings)
        return None, *grads[:4], None, None, *grads[4:], None, None, None, None


@torch.library.custom_op(
    "fastkge::multiscale_conv", mutates_args=("image_mean", "image_var", "map_mean", "map_var")
)
def _forward(
    tokens: Tensor, weight: Tensor,
    image_gamma: Tensor, image_beta: Tensor, image_mean: Tensor, image_var: Tensor,
    map_gamma: Tensor, map_beta: Tensor, map_mean: Tensor, map_var: Tensor,
    image_keep: Tensor | None, map_keep: Tensor | None, image_scale: float, map_scale: float,
    splicing: str, numbers: list[int], training: bool, bf16: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    from fastkge_kernels.multiscale_conv.kernels import geometry, passes

    shape = geometry.geometry(_layout(splicing, numbers), bf16)
    with (
        contiguous_norm(BatchNorm(image_gamma, image_beta, image_mean, image_var)) as image_norm,
        contiguous_norm(BatchNorm(map_gamma, map_beta, map_mean, map_var)) as map_norm,
    ):
        dropouts = (image_keep, image_scale), (map_keep, map_scale)
        return passes.forward(tokens, weight, image_norm, map_norm, *dropouts, training, shape)


@_forward.register_fake
def _(tokens: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    *_, splicing, numbers, _, bf16 = arguments
    layout, batch = _layout(splicing, numbers), tokens.shape[0]
    features = tokens.new_empty(batch, layout.features, dtype=torch.bfloat16 if bf16 else torch.float32)
    statistics = (tokens.new_empty(2, size, dtype=torch.float32) for size in (layout.channels, layout.maps))
    return features, features.new_empty(batch, layout.channels, 2 * layout.dim), *statistics


@torch.library.custom_op("fastkge::multiscale_conv_backward", mutates_args=())
def _backward(
    grad_features: Tensor, tokens: Tensor, weight: Tensor,
    image_gamma: Tensor, map_gamma: Tensor, map_beta: Tensor,
    image: Tensor, image_statistics: Tensor, map_statistics: Tensor,
    image_keep: Tensor | None, map_keep: Tensor | None, image_scale: float, map_scale: float,
    splicing: str, numbers: list[int], training: bool, bf16: bool,
) -> list[Tensor]:  # fmt: skip
    from fastkge_kernels.multiscale_conv.kernels import geometry, passes

    return passes.backward(
        grad_features.contiguous(), tokens, weight,
        image_gamma.contiguous(), map_gamma.contiguous(), map_beta.contiguous(),
        image, image_statistics, map_statistics, (image_keep, image_scale), (map_keep, map_scale),
        training, geometry.geometry(_layout(splicing, numbers), bf16),
    )  # fmt: skip


@_backward.register_fake
def _(
    grad_features: Tensor, tokens: Tensor, weight: Tensor, image_gamma: Tensor, map_gamma: Tensor, *_: object
) -> list[Tensor]:
    parameters = weight, image_gamma, image_gamma, map_gamma, map_gamma
    return [tokens.new_empty(tokens.shape), *(x.new_empty(x.shape, dtype=torch.float32) for x in parameters)]
