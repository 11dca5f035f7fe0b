"""The paper's deep interaction in stock PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastkge_kernels.backend import Precision
from fastkge_kernels.batch_norm import BatchNorm
from fastkge_kernels.dropout import DropoutMask
from fastkge_kernels.multiscale_conv.layout import ConvLayout


def splice(tokens: Tensor, layout: ConvLayout) -> Tensor:
    """Tokens [B, 2t, d/t], the entity's before the relation's, as an image [B, channels, height, width]."""
    embeddings = tokens.unflatten(1, (2, layout.tokens))
    channels = []
    for pattern in layout.patterns:
        if pattern == "stack":
            cells = embeddings
        elif pattern == "alternate":
            cells = embeddings.transpose(1, 2)
        else:
            # Two consecutive cells take a value of each embedding, the entity's on the even square.
            pairs = embeddings.flatten(2).transpose(1, 2)
            first = torch.arange(0, 2 * layout.dim, 2, device=tokens.device)[:, None]
            odd = (first // layout.width + first % layout.width) % 2 == 1
            cells = torch.where(odd, pairs.flip(2), pairs)
        channels.append(cells.flatten(1).unflatten(1, (layout.height, layout.width)))
    return torch.stack(channels, dim=1)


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
    with torch.autocast(tokens.device.type, torch.bfloat16, enabled=precision == "bf16"):
        image = image_norm.apply(splice(tokens.to(weight.dtype), layout), training)
        if image_dropout is not None:
            image = image_dropout.apply(image)
        features = []
        for scale in layout.scales:
            filters = weight[scale.taps].T.reshape(layout.filters, layout.channels, scale.height, scale.width)
            maps = F.relu(map_norm.select(scale.maps).apply(F.conv2d(image, filters), training))
            if map_dropout is not None:
                maps = DropoutMask(map_dropout.keep[:, scale.maps, None, None], map_dropout.scale).apply(maps)
            features.append(maps.permute(0, 2, 3, 1).flatten(1))
        return torch.cat(features, dim=1)
