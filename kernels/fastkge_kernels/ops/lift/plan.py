"""The layer shapes of a lifting network, and weights to start it from."""

import math
from dataclasses import dataclass
from itertools import count, islice, pairwise
from typing import Literal, NamedTuple

import torch
from torch import Tensor

_MAX_LAYERS = 8


class Layer(NamedTuple):
    """A transposed convolution with stride 1 and no padding, between square maps."""

    in_channels: int
    in_side: int
    out_channels: int
    out_side: int

    @property
    def kernel(self) -> int:
        return self.out_side - self.in_side + 1

    @property
    def in_width(self) -> int:
        return self.in_channels * self.in_side**2

    @property
    def out_width(self) -> int:
        return self.out_channels * self.out_side**2

    @property
    def weight_shape(self) -> tuple[int, int, int, int]:
        return self.in_channels, self.out_channels, self.kernel, self.kernel


@dataclass(frozen=True)
class LiftPlan:
    """The map before the first layer and after each one: `channels[i] × sides[i] × sides[i]`.

    A fully connected layer is the one between maps of side 1.
    """

    channels: tuple[int, ...]
    sides: tuple[int, ...]

    def __post_init__(self) -> None:
        if len(self.channels) != len(self.sides) or len(self.sides) < 2:
            raise ValueError("a lift plan needs as many channel counts as sides, and at least two of each")
        if min(*self.channels, *self.sides) < 1 or any(b < a for a, b in pairwise(self.sides)):
            raise ValueError("a lift plan's channels and sides must be positive, and sides cannot shrink")

    @property
    def layers(self) -> list[Layer]:
        channels, sides = self.channels, self.sides
        return [Layer(channels[i], sides[i], channels[i + 1], sides[i + 1]) for i in range(len(sides) - 1)]

    @property
    def input_width(self) -> int:
        return self.layers[0].in_width

    @property
    def output_width(self) -> int:
        return self.layers[-1].out_width


def plan_lift(
    input_width: int, output_width: int, layers: int = 2, kind: Literal["conv", "linear"] = "conv"
) -> LiftPlan:
    """Layer shapes from `input_width` to `output_width`. (16, 512) gives the LiftNet paper's network.

    Convolutions start from the largest square map that can grow in every layer, with kernels as near to
    3 × 3 as the output allows, and double their channels. Fully connected widths grow geometrically.
    """
    if kind not in ("conv", "linear"):
        raise ValueError(f"kind must be conv or linear, not {kind!r}")
    if min(input_width, output_width) < 1:
        raise ValueError(f"widths must be positive, not {input_width} and {output_width}")
    if not 1 <= layers <= _MAX_LAYERS:
        raise ValueError(f"a lifting network has 1 to {_MAX_LAYERS} layers, not {layers}")
    if kind == "linear":
        growth = (output_width / input_width) ** (1 / layers)
        hidden = [16 * math.ceil(round(input_width * growth**i) / 16) for i in range(1, layers)]
        return LiftPlan((input_width, *hidden, output_width), (1,) * (layers + 1))

    ends = _end_sides(input_width, output_width, layers)
    if ends is None:
        near = ", ".join(f"{a} to {b}" for a, b in _near_pairs(input_width, output_width, layers))
        raise ValueError(
            f"cannot lift {input_width} to {output_width} in {layers} convolutions: each width must be "
            f"channels × side², and the side must grow in every layer. Near pairs that can be built: {near}. "
            "Fully connected layers take any widths"
        )
    first, last = ends
    sides = [first + (last - first) * i // layers for i in range(layers + 1)]
    out_channels = output_width // last**2
    # No hidden map is narrower than the input, which would lose some of it.
    hidden = [
        max(2, out_channels >> (layers - i), math.ceil(input_width / sides[i] ** 2)) for i in range(1, layers)
    ]
    return LiftPlan((input_width // first**2, *hidden, out_channels), tuple(sides))


def init_lift_weights(plan: LiftPlan) -> list[Tensor]:
    """Random filters `[in, out, k, k]`, one tensor a layer, scaled to keep the input's variance."""
    weights = []
    for layer in plan.layers:
        # Cells near the border get fewer terms than the kernel has: this is the mean.
        terms = layer.in_width * layer.kernel**2 / layer.out_side**2
        weight = torch.randn(layer.weight_shape)
        # So few weights would miss their variance by chance.
        weights.append(weight / (terms * weight.square().mean()).sqrt())
    return weights


def _square_sides(width: int) -> list[int]:
    return [side for side in range(2, math.isqrt(width) + 1) if width % side**2 == 0]


def _end_sides(input_width: int, output_width: int, layers: int) -> tuple[int, int] | None:
    for first in reversed(_square_sides(input_width)):
        lasts = [side for side in _square_sides(output_width) if side >= first + layers]
        if lasts:
            return first, min((abs(side - first - 2 * layers), side) for side in lasts)[1]
    return None


def _near_pairs(input_width: int, output_width: int, layers: int) -> list[tuple[int, int]]:
    inputs = [input_width]
    if not _square_sides(input_width):
        inputs = [width for width in (input_width // 4 * 4, input_width // 4 * 4 + 4) if width]
    pairs: list[tuple[int, int]] = []
    for width in inputs:
        for outputs in (range(output_width, 0, -1), count(output_width + 1)):
            pairs += islice(((width, out) for out in outputs if _end_sides(width, out, layers)), 1)
    return pairs
