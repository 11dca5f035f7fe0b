"""One call of `multiscale_conv`."""

from typing import NamedTuple

from torch import Tensor

from fastkge_kernels.common.backends import Precision
from fastkge_kernels.common.batch_norm import BatchNorm
from fastkge_kernels.ops.multiscale_conv.layout import ConvLayout, Splicing


class Problem(NamedTuple):
    tokens: Tensor
    weight: Tensor
    image_gamma: Tensor
    image_beta: Tensor
    map_gamma: Tensor
    map_beta: Tensor
    image_mean: Tensor
    image_variance: Tensor
    map_mean: Tensor
    map_variance: Tensor
    image_keep: Tensor | None
    map_keep: Tensor | None
    image_scale: float
    map_scale: float
    splicing: Splicing
    sizes: list[int]  # from `sizes_of`
    training: bool
    precision: Precision

    def image_norm(self) -> BatchNorm:
        return BatchNorm(self.image_gamma, self.image_beta, self.image_mean, self.image_variance)

    def map_norm(self) -> BatchNorm:
        return BatchNorm(self.map_gamma, self.map_beta, self.map_mean, self.map_variance)

    def layout(self) -> ConvLayout:
        dim, tokens, filters, height, *sides = [int(size) for size in self.sizes]
        kernel_sizes = tuple(zip(sides[::2], sides[1::2], strict=True))
        return ConvLayout(dim, tokens, self.splicing, kernel_sizes, filters, height)


def sizes_of(layout: ConvLayout) -> list[int]:
    """An operator takes no dataclass, so the layout crosses as its splicing and these."""
    sides = [side for size in layout.kernel_sizes for side in size]
    return [layout.dim, layout.tokens, layout.filters, layout.height, *sides]
