"""The shapes of the image, the packed weight and the flattened features."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

Splicing = Literal["stack", "alternate", "chequer", "stack-alternate", "stack-chequer", "alternate-chequer"]


class Scale(NamedTuple):
    """One kernel size, and its share of the tensors that all sizes are packed into."""

    height: int
    width: int
    out_height: int
    out_width: int
    taps: slice  # rows of the weight, ordered (channel, kernel row, kernel column)
    maps: slice  # channels of the second batch norm
    features: slice  # columns of the result, ordered (row, column, filter)

    @property
    def positions(self) -> int:
        return self.out_height * self.out_width


@dataclass(frozen=True)
class ConvLayout:
    """Two embeddings of width `dim`, in `tokens` tokens each, as an image of `height` × 2·dim/height."""

    dim: int
    tokens: int
    splicing: Splicing
    kernel_sizes: tuple[tuple[int, int], ...]
    filters: int
    height: int = 16

    def __post_init__(self) -> None:
        for name in ("dim", "tokens", "filters", "height"):
            if getattr(self, name) < 1:
                raise ValueError(f"{name} must be at least 1, not {getattr(self, name)}")
        if self.splicing not in get_args(Splicing):
            raise ValueError(
                f"splicing must be one of {', '.join(get_args(Splicing))}, not {self.splicing!r}"
            )
        if self.dim % self.tokens:
            raise ValueError(f"tokens must divide dim ({self.dim}), and {self.tokens} does not")
        if 2 * self.dim % self.height:
            raise ValueError(
                f"the image height must divide 2 × dim ({2 * self.dim}), and {self.height} does not"
            )
        if not self.kernel_sizes:
            raise ValueError("kernel_sizes must hold at least one (height, width)")
        for size in self.kernel_sizes:
            if len(size) != 2 or not (1 <= size[0] <= self.height and 1 <= size[1] <= self.width):
                raise ValueError(
                    f"a kernel size must be a (height, width) from (1, 1) to the image's "
                    f"({self.height}, {self.width}), not {size}"
                )

    @property
    def width(self) -> int:
        return 2 * self.dim // self.height

    @property
    def patterns(self) -> list[str]:
        """How each channel is spliced."""
        return self.splicing.split("-")

    @property
    def channels(self) -> int:
        return len(self.patterns)

    @property
    def maps(self) -> int:
        return len(self.kernel_sizes) * self.filters

    @property
    def taps(self) -> int:
        return int(self.scales[-1].taps.stop)

    @property
    def features(self) -> int:
        return int(self.scales[-1].features.stop)

    @property
    def scales(self) -> list[Scale]:
        scales = []
        tap = feature = 0
        for index, (height, width) in enumerate(self.kernel_sizes):
            out_height, out_width = self.height - height + 1, self.width - width + 1
            taps = slice(tap, tap + self.channels * height * width)
            maps = slice(index * self.filters, (index + 1) * self.filters)
            features = slice(feature, feature + out_height * out_width * self.filters)
            scales.append(Scale(height, width, out_height, out_width, taps, maps, features))
            tap, feature = taps.stop, features.stop
        return scales
