import torch

from fastkge_kernels import ConvLayout, init_conv_weight, multiscale_conv
from fastkge_kernels.common.dropout import DropoutMask
from tests.harness.cases import Case
from tests.kernels.cases.projection import clear_the_kink, norm_inputs, take_norm

SIZES = ((1, 9), (2, 4), (3, 3))
DEFAULT = ConvLayout(256, 4, "stack-alternate", SIZES, 16)


def case(name, batch, layout, training=True, dropout=True, token_mean=0.3, image_mean=0.0, **options):
    def inputs():
        tokens = token_mean + torch.randn(batch, 2 * layout.tokens, layout.dim // layout.tokens)
        tensors = {
            "tokens": tokens.requires_grad_(),
            "weight": init_conv_weight(layout).requires_grad_(),
            **norm_inputs("image", layout.channels, image_mean),
            **norm_inputs("map", layout.maps),
            "image keep": torch.rand(batch, layout.channels, layout.height, layout.width) > 0.2,
            "map keep": torch.rand(batch, layout.maps) > 0.3,
        }
        return clear_the_kink("map", tensors, maps)

    def maps(inputs):
        features = call(inputs, "reference", "fp32", drop_maps=False)[0]
        return [features[:, scale.features].reshape(-1, layout.filters) for scale in layout.scales]

    def call(inputs, backend, precision, drop_maps=dropout):
        image_norm, map_norm = take_norm("image", inputs), take_norm("map", inputs)
        features = multiscale_conv(
            inputs["tokens"],
            inputs["weight"],
            image_norm,
            map_norm,
            layout,
            training=training,
            image_dropout=DropoutMask(inputs["image keep"], 1 / 0.8) if dropout else None,
            map_dropout=DropoutMask(inputs["map keep"], 1 / 0.7) if drop_maps else None,
            backend=backend,
            precision=precision,
        )
        return features, *image_norm[2:], *map_norm[2:]

    return Case(f"multiscale_conv-{name}", inputs, call, **options)


ODD = ConvLayout(15, 3, "alternate-chequer", ((1, 3), (3, 2)), 5, height=6)
_KERNELS_ONLY = {"precisions": ("fp32",), "backends": ("cpu", "triton")}  # torch is stock batch norm

SMALL = [
    case("odd", 5, ODD, traced=True),
    case("evaluation-one-row", 1, ODD, training=False, dropout=False),
    case("evaluation-dropout", 3, ConvLayout(12, 2, "stack-chequer", ((2, 2),), 3, 4), training=False),
    case("several-tiles", 5, ConvLayout(72, 4, "stack-alternate", ((2, 4), (3, 3)), 16, 8), dropout=False),
    case("many-filters", 2, ConvLayout(12, 1, "chequer", ((2, 3), (1, 1)), 35, 4)),
    case("large-means", 3, ODD, dropout=False, token_mean=100.0, image_mean=30.0, **_KERNELS_ONLY),
]
REAL = [
    case("4-tokens-batch-128", 128, DEFAULT),
    case("2-tokens-batch-256", 256, ConvLayout(256, 2, "stack-alternate", SIZES, 16)),
    case("single-size-batch-128", 128, ConvLayout(256, 4, "stack-alternate", ((2, 4),), 16)),
]
SUPPORTED = [
    case("evaluation-one-row", 1, DEFAULT, training=False, dropout=False),
    case("width-200", 37, ConvLayout(200, 2, "chequer", ((1, 5), (2, 5), (3, 4)), 7)),
    case("width-512", 9, ConvLayout(512, 16, "alternate-chequer", ((3, 3), (5, 5)), 96)),
    case("11x11", 9, ConvLayout(128, 1, "stack-chequer", ((11, 11),), 32), precisions=("fp32",)),
]
