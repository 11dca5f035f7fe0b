"""A PyTorch module as an ONNX graph for any batch size."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import onnx_ir as ir
import onnxscript.optimizer
import torch
from torch import Tensor, nn

from fastkge_export.errors import ExportError
from fastkge_export.writer.batch_norm import fold_batch_norms
from fastkge_export.writer.builder import OPSET

# Slices and transposes of weights up to this many numbers are computed now.
_FOLDED_NUMBERS = 1 << 26


def trace(module: nn.Module, *examples: Tensor) -> ir.Graph:
    """The examples share their first dimension, which must exceed 1: a size of 1 is traced as a constant."""
    batch = torch.export.Dim.DYNAMIC
    try:
        with _quiet(), torch.no_grad():
            program = torch.export.export(
                module, examples, dynamic_shapes=[{0: batch} for _ in examples], strict=False
            )
            converted = torch.onnx.export(program, opset_version=OPSET, optimize=False, verbose=False)
    except RuntimeError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise ExportError(f"PyTorch cannot trace this model to ONNX for any batch size: {cause}") from error
    assert converted is not None
    model: ir.Model = converted.model
    with _quiet():
        onnxscript.optimizer.optimize(model, input_size_limit=_FOLDED_NUMBERS)
    fold_batch_norms(model.graph)
    onnxscript.optimizer.remove_unused_nodes(model)
    return model.graph


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter reports on torchvision, its deprecations and its own passes: nothing a user can act on."""
    loggers = [logging.getLogger(name) for name in ("torch.onnx", "onnxscript")]
    levels = [logger.level for logger in loggers]
    for logger in loggers:
        logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
