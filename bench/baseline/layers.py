"""LiftNet and the three stages of SDFormer, as `torch.nn` modules."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from bench.baseline.recipe import Recipe


class LiftNet(nn.Module):
    def __init__(self, width: int, shapes: Sequence[tuple[int, int, int]]) -> None:
        super().__init__()
        side = math.isqrt(width // shapes[0][0])
        self.shape: tuple[int, ...] = shapes[0][0], side, side
        self.layers = nn.ModuleList(nn.ConvTranspose2d(*shape, bias=False) for shape in shapes)
        if all(kernel == 1 for _, _, kernel in shapes):
            self.shape = (width,)
            self.layers = nn.ModuleList(nn.Linear(*shape[:2], bias=False) for shape in shapes)

    def forward(self, rows: Tensor) -> Tensor:
        """[M, parts · width] to [M, parts · dim]."""
        maps = rows.view(-1, *self.shape)
        for layer in self.layers:
            maps = layer(maps).tanh()
        return maps.reshape(len(rows), -1)


class Block(nn.Module):
    """`nn.TransformerEncoderLayer` would spend time on two dropouts that SDFormer does not have."""

    def __init__(self, width: int, recipe: Recipe) -> None:
        super().__init__()
        self.heads = recipe.heads
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.up = nn.Linear(width, recipe.feedforward * width)
        self.down = nn.Linear(recipe.feedforward * width, width)
        self.dropout = nn.Dropout(recipe.attention_drop)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norms[0](x)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        if q.is_cpu and q.dtype == torch.bfloat16:  # here the fused kernel is the slower on so few tokens
            context = (q @ k.mT * q.shape[-1] ** -0.5).softmax(-1) @ v
        else:
            context = F.scaled_dot_product_attention(q, k, v)
        x = x + self.dropout(self.out(context.transpose(1, 2).flatten(2)))
        result: Tensor = x + self.dropout(self.down(F.gelu(self.up(self.norms[1](x)))))
        return result


class TokenAttention(nn.Module):
    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        self.width = recipe.dim // recipe.tokens
        self.norms = nn.ModuleList(nn.LayerNorm(self.width) for _ in range(2))
        self.blocks = nn.Sequential(*(Block(self.width, recipe) for _ in range(recipe.layers)))

    def forward(self, entity: Tensor, relation: Tensor) -> Tensor:
        sides = zip(self.norms, (entity, relation), strict=True)
        tokens: Tensor = self.blocks(
            torch.cat([norm(rows.unflatten(1, (-1, self.width))) for norm, rows in sides], 1)
        )
        return tokens


class MultiscaleConv(nn.Module):
    """With Stack&Alternate splicing. Features come in the order in which they lie in memory."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        self.shape = height, width = recipe.image_height, 2 * recipe.dim // recipe.image_height
        self.features = recipe.filters * sum(
            (height - h + 1) * (width - w + 1) for h, w in recipe.kernel_sizes
        )
        self.image = nn.Sequential(nn.BatchNorm2d(2), nn.Dropout(recipe.emb_drop))
        self.scales = nn.ModuleList(
            nn.Sequential(
                nn.Conv2d(2, recipe.filters, size, bias=False),
                nn.BatchNorm2d(recipe.filters),
                nn.ReLU(inplace=True),
                nn.Dropout2d(recipe.feat_drop),
            )
            for size in recipe.kernel_sizes
        )

    def forward(self, tokens: Tensor) -> Tensor:
        alternate = tokens.unflatten(1, (2, -1)).transpose(1, 2)
        image = self.image(torch.stack([tokens.flatten(1), alternate.flatten(1)], 1).unflatten(2, self.shape))
        if image.is_cpu and torch.is_autocast_enabled("cpu"):  # only here is channels-last the slower
            return torch.cat([scale(image).flatten(1) for scale in self.scales], 1)
        image = image.contiguous(memory_format=torch.channels_last)
        return torch.cat([scale(image).permute(0, 2, 3, 1).flatten(1) for scale in self.scales], 1)


def projection(features: int, recipe: Recipe) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(features, recipe.dim), nn.Dropout(recipe.hid_drop), nn.BatchNorm1d(recipe.dim), nn.ReLU()
    )
