"""Folding a batch norm into the convolutions that read it.

onnxscript's optimizer folds only one that follows a convolution or a matrix product.
"""

from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray


def fold_batch_norms(graph: ir.Graph) -> None:
    """`conv(scale · x + shift, W, b) = conv(x, scale · W, b + Σ shift · W)`, where nothing is padded."""
    for norm in graph:
        if norm.op_type != "BatchNormalization" or not (statistics := _weights(norm)):
            continue
        gain, bias, mean, variance = (values[:, None, None] for values in statistics)
        scale = gain / np.sqrt(variance + norm.attributes.get_float("epsilon", 1e-5))
        shift = bias - mean * scale
        for conv in norm.outputs[0].consumers():
            if not _unpadded(conv) or not (weights := _weights(conv)) or weights[0].ndim != 4:
                continue
            filters, *offset = weights
            folded = filters * scale, sum(offset, (filters * shift).sum((1, 2, 3)))
            conv.resize_inputs(3)
            conv.replace_input_with(0, norm.inputs[0])
            for index, array in enumerate(folded, 1):
                name = f"{conv.name}.{index}"
                value = ir.Value(name=name, const_value=ir.tensor(array.astype(np.float32), name=name))
                graph.register_initializer(value)
                conv.replace_input_with(index, value)


def _unpadded(node: ir.Node) -> bool:
    attributes = node.attributes
    padded = any(attributes.get_ints("pads", ())) or attributes.get_string("auto_pad", "").startswith("SAME")
    return node.op_type == "Conv" and not padded and attributes.get_int("group", 1) == 1


def _weights(node: ir.Node) -> list[NDArray[Any]]:
    """A node's inputs after the first, in float64; none unless all are constant."""
    tensors = [value.const_value for value in node.inputs[1:] if value is not None]
    arrays = [tensor.numpy().astype(np.float64) for tensor in tensors if tensor is not None]
    return arrays if len(arrays) == len(tensors) else []
