"""SDFormer (Li et al., 2024): attention among the tokens of h and r, then convolutions of several sizes."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from fastkge.models.model import Model
from fastkge_kernels import (
    AttentionWeights,
    BatchNorm,
    DropoutMask,
    Queries,
    draw_dropout_masks,
    init_attention_weights,
    init_conv_weight,
    multiscale_conv,
    projection,
    token_attention,
)


class SDFormer(Model):
    """score(h, r, e) = projection(multiscale_conv(token_attention(h, r))) · e + bias[e]"""

    multiplied = ("projection.weight",)

    def __init__(self, num_entities: int, num_relations: int, **settings: Any) -> None:
        super().__init__(num_entities, num_relations, **settings)
        chosen = self.settings
        width = chosen.dim // chosen.tokens
        attention = init_attention_weights(width, chosen.feedforward * width, chosen.layers)
        self.attention = nn.ParameterDict(attention._asdict())
        self.layout = chosen.conv_layout if chosen.convolution else None
        if self.layout:
            self.image_norm = _Norm(self.layout.channels)
            self.filters = nn.Parameter(init_conv_weight(self.layout))
            self.map_norm = _Norm(self.layout.maps)
        self.projection = nn.Linear(self.layout.features if self.layout else 2 * chosen.dim, chosen.dim)
        self.query_norm = _Norm(chosen.dim)
        # A sigmoid that starts at the share of true candidates need not spend its first epochs learning it.
        rivals = num_entities if chosen.candidates == "all" else min(chosen.negatives, num_entities)
        self.bias = nn.Parameter(
            torch.full([num_entities], -math.log(rivals) if chosen.loss == "sigmoid" else 0.0)
        )

    def encode(self, entity: Tensor, relation: Tensor) -> Queries:
        chosen = self.settings
        how: dict[str, Any] = {"backend": self.backend, "precision": self.precision}
        attention_mask, query_mask, image_mask, map_mask = self._dropout_masks(entity.shape[0])
        attention = AttentionWeights(*[self.attention[name] for name in AttentionWeights._fields])
        tokens = token_attention(
            entity,
            relation,
            attention,
            tokens=chosen.tokens,
            heads=chosen.heads,
            dropout=attention_mask,
            **how,
        )
        how["training"] = self.training
        if self.layout:
            norms = self.image_norm.tensors(), self.map_norm.tensors()
            features = multiscale_conv(
                tokens,
                self.filters,
                *norms,
                self.layout,
                image_dropout=image_mask,
                map_dropout=map_mask,
                **how,
            )
        else:
            features = tokens.flatten(1)
        weight, bias = self.operand("projection.weight", self.projection.weight), self.projection.bias
        return Queries(
            projection(features, weight, bias, self.query_norm.tensors(), dropout=query_mask, **how)
        )

    def _dropout_masks(self, batch: int) -> list[DropoutMask | None]:
        if not self.training:
            return [None] * 4
        chosen, layout = self.settings, self.layout
        tokens = (chosen.layers, 2, batch, 2 * chosen.tokens, chosen.dim // chosen.tokens)
        requests: list[tuple[tuple[int, ...], float]] = [
            (tokens, chosen.attention_drop if chosen.layers else 0),
            ((batch, chosen.dim), chosen.hid_drop),
        ]
        if layout is None:
            return [*draw_dropout_masks(requests, self.device), None, None]
        image = (batch, layout.channels, layout.height, 2 * chosen.dim // layout.height)
        requests += [(image, chosen.emb_drop), ((batch, layout.maps), chosen.feat_drop)]
        return draw_dropout_masks(requests, self.device)


class _Norm(nn.Module):
    """The tensors of a batch norm that a fused operation applies."""

    running_mean: Tensor
    running_var: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(channels))
        self.bias = nn.Parameter(torch.zeros(channels))
        self.register_buffer("running_mean", torch.zeros(channels))
        self.register_buffer("running_var", torch.ones(channels))

    def tensors(self) -> BatchNorm:
        return BatchNorm(self.weight, self.bias, self.running_mean, self.running_var)
