"""SDFormer's last layer, from the flattened features to the query."""

from torch import Tensor

from fastkge_kernels.backend import Backend, Precision, product_dtype, resolve_backend
from fastkge_kernels.batch_norm import BatchNorm, check_inputs
from fastkge_kernels.dropout import DropoutMask
from fastkge_kernels.projection import reference, torch_backend, triton_backend

_BACKENDS = {"reference": reference, "torch": torch_backend, "triton": triton_backend}


def projection(
    features: Tensor,
    weight: Tensor,
    bias: Tensor,
    norm: BatchNorm,
    *,
    training: bool,
    dropout: DropoutMask | None = None,
    backend: Backend = "auto",
    precision: Precision = "fp32",
) -> Tensor:
    """`relu(norm(dropout(features @ weight.T + bias)))`, float32 [B, d].

    Args:
        features: [B, F].
        weight: [d, F].
        bias: [d].
        norm: over [d].
        training: normalise by the batch's statistics, and update the running ones.
        dropout: keeps [B, d].
    """
    product_dtype(precision)
    backend = resolve_backend(backend, features.device)
    if features.ndim != 2 or weight.ndim != 2 or weight.numel() == 0:
        raise ValueError(
            f"features must be [B, F] and weight [d, F], with d and F at least 1, "
            f"not {list(features.shape)} and {list(weight.shape)}"
        )
    batch, (dim, width) = features.shape[0], weight.shape
    check_inputs(
        features.device,
        features=(features, (batch, width)),
        weight=(weight, (dim, width)),
        bias=(bias, (dim,)),
        norm=(norm, (dim,)),
        dropout=(dropout, (batch, dim)),
    )
    if training and batch == 1:
        raise ValueError("batch norm needs a batch of at least 2 in training")
    # An empty batch has no statistics and nothing to compute: stock PyTorch gives the shapes.
    queries: Tensor = _BACKENDS["reference" if batch == 0 else backend].projection(
        features, weight, bias, norm, training, dropout, precision
    )
    return queries
