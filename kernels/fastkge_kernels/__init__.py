"""Fused operations for knowledge graph embeddings: tensors in, tensors out."""

from fastkge_kernels.backend import Backend, Precision, fastest_precision, resolve_backend
from fastkge_kernels.batch_norm import BatchNorm
from fastkge_kernels.dropout import DropoutMask, draw_dropout_masks
from fastkge_kernels.entity_rows import EntityRows
from fastkge_kernels.lift.api import lift
from fastkge_kernels.lift.plan import LiftPlan, init_lift_weights, plan_lift
from fastkge_kernels.multiscale_conv.api import init_conv_weight, multiscale_conv
from fastkge_kernels.multiscale_conv.layout import ConvLayout, Splicing
from fastkge_kernels.projection.api import projection
from fastkge_kernels.rank.api import rank
from fastkge_kernels.row_adam.api import row_adam
from fastkge_kernels.row_adam.moments import Moments
from fastkge_kernels.score_loss.api import score_loss
from fastkge_kernels.scoring.api import scores
from fastkge_kernels.scoring.types import KnownAnswers, Metric, Queries
from fastkge_kernels.token_attention.api import token_attention
from fastkge_kernels.token_attention.weights import AttentionWeights, init_attention_weights
from fastkge_kernels.top_k.api import top_k

__all__ = [
    "AttentionWeights",
    "Backend",
    "BatchNorm",
    "ConvLayout",
    "DropoutMask",
    "EntityRows",
    "KnownAnswers",
    "LiftPlan",
    "Metric",
    "Moments",
    "Precision",
    "Queries",
    "Splicing",
    "draw_dropout_masks",
    "fastest_precision",
    "init_attention_weights",
    "init_conv_weight",
    "init_lift_weights",
    "lift",
    "multiscale_conv",
    "plan_lift",
    "projection",
    "rank",
    "resolve_backend",
    "row_adam",
    "score_loss",
    "scores",
    "token_attention",
    "top_k",
]
