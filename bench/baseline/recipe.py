"""The settings that the baseline reads. They have the names and meanings of fastkge's."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Recipe:
    model: str
    dim: int
    lift: int | None
    lift_shapes: tuple[tuple[int, int, int], ...]  # each layer's input channels, output channels and kernel
    query_drop: float
    n3: float
    distance: str
    margin: float

    tokens: int
    heads: int
    layers: int
    feedforward: int
    attention_drop: float
    image_height: int
    kernel_sizes: tuple[tuple[int, int], ...]
    filters: int
    emb_drop: float
    feat_drop: float
    hid_drop: float

    candidates: str
    negatives: int
    mask_known: bool
    loss: str
    label_smoothing: float
    batch_size: int
    lr: float
    entity_lr_factor: float
    weight_decay: float
    row_updates: bool
