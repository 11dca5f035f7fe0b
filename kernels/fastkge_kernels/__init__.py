"""Fused operations for knowledge graph embeddings: tensors in, tensors out."""

from fastkge_kernels.common.backends import Backend, Precision, fastest_precision, resolve_backend
from fastkge_kernels.common.batch_norm import BatchNorm
from fastkge_kernels.common.buffers import BufferPool
from fastkge_kernels.common.compiling import running_seconds
from fastkge_kernels.common.dropout import DropoutMask
from fastkge_kernels.ops.adam.api import adam, row_adam
from fastkge_kernels.ops.adam.problem import Gradient, Moments
from fastkge_kernels.ops.combine.api import Combined, combine
from fastkge_kernels.ops.combine.problem import Form
from fastkge_kernels.ops.combine.reference import cubed_norm
from fastkge_kernels.ops.dropout.api import draw_dropout_masks
from fastkge_kernels.ops.gather.api import gather
from fastkge_kernels.ops.lift.api import lift
from fastkge_kernels.ops.lift.plan import LiftPlan, init_lift_weights, plan_lift
from fastkge_kernels.ops.multiscale_conv.api import init_conv_weight, multiscale_conv
from fastkge_kernels.ops.multiscale_conv.layout import ConvLayout, Splicing
from fastkge_kernels.ops.projection.api import projection
from fastkge_kernels.ops.rank.api import rank
from fastkge_kernels.ops.score_loss.api import score_loss
from fastkge_kernels.ops.token_attention.api import token_attention
from fastkge_kernels.ops.token_attention.weights import AttentionWeights, init_attention_weights
from fastkge_kernels.ops.top_k.api import top_k
from fastkge_kernels.scoring.api import scores
from fastkge_kernels.scoring.entity_rows import EntityRows
from fastkge_kernels.scoring.types import KnownAnswers, Metric, Queries

__all__ = [
    "AttentionWeights",
    "Backend",
    "BatchNorm",
    "BufferPool",
    "Combined",
    "ConvLayout",
    "DropoutMask",
    "EntityRows",
    "Form",
    "Gradient",
    "KnownAnswers",
    "LiftPlan",
    "Metric",
    "Moments",
    "Precision",
    "Queries",
    "Splicing",
    "adam",
    "combine",
    "cubed_norm",
    "draw_dropout_masks",
    "fastest_precision",
    "gather",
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
    "running_seconds",
    "score_loss",
    "scores",
    "token_attention",
    "top_k",
]
