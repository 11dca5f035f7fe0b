"""The paper's deep interaction in stock PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastkge_kernels.common.dropout import dropped
from fastkge_kernels.ops.multiscale_conv.layout import ConvLayout
from fastkge_kernels.ops.multiscale_conv.problem import Problem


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


def multiscale_conv(problem: Problem) -> Tensor:
    tokens, weight, layout, training = problem.tokens, problem.weight, problem.layout(), problem.training
    with torch.autocast(tokens.device.type, torch.bfloat16, enabled=problem.precision == "bf16"):
        image = problem.image_norm().apply(splice(tokens.to(weight.dtype), layout), training)
        image = dropped(image, problem.image_keep, problem.image_scale)
        features = []
        for scale in layout.scales:
            filters = weight[scale.taps].T.reshape(layout.filters, layout.channels, scale.height, scale.width)
            maps = F.relu(problem.map_norm().select(scale.maps).apply(F.conv2d(image, filters), training))
            if problem.map_keep is not None:
                maps = dropped(maps, problem.map_keep[:, scale.maps, None, None], problem.map_scale)
            features.append(maps.permute(0, 2, 3, 1).flatten(1))
        return torch.cat(features, dim=1)
