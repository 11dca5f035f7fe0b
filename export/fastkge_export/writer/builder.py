"""Writing an ONNX graph one operator at a time."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

OPSET = 18
"""The CUDA provider of ONNX Runtime trails the newest opsets, and covers this one."""

Operand = ir.Value | NDArray[Any] | float | None
Shape = Sequence[int | str]


def typed(name: str, dtype: ir.DataType, shape: Shape) -> ir.Value:
    return ir.Value(name=name, type=ir.TensorType(dtype), shape=ir.Shape(shape))


def integers(*values: int) -> NDArray[np.int64]:
    return np.array(values, np.int64)


class Builder:
    def __init__(self, name: str, numbers: Iterator[int] | None = None) -> None:
        self.graph = ir.Graph([], [], nodes=[], name=name, opset_imports={"": OPSET})
        self._numbers = numbers or itertools.count()
        self._shared: dict[ir.Value, ir.Value] = {}

    def subgraph(self, name: str) -> "Builder":
        """A loop's body, whose names do not clash with this graph's."""
        return Builder(name, self._numbers)

    def input(self, name: str, dtype: ir.DataType, shape: Shape) -> ir.Value:
        self.graph.inputs.append(typed(name, dtype, shape))
        return self.graph.inputs[-1]

    def output(self, value: ir.Value, name: str, dtype: ir.DataType, shape: Shape) -> None:
        value.name, value.type, value.shape = name, ir.TensorType(dtype), ir.Shape(shape)
        self.graph.outputs.append(value)

    def name(self, stem: str) -> str:
        return f"{stem}_{next(self._numbers)}"

    def constant(self, array: NDArray[Any] | float, stem: str = "constant") -> ir.Value:
        """An initializer. A Python number becomes float32."""
        name = self.name(stem)
        tensor = ir.tensor(array if isinstance(array, np.ndarray) else np.array(array, np.float32), name=name)
        value = typed(name, tensor.dtype, tensor.shape.numpy())
        value.const_value = tensor
        self.graph.register_initializer(value)
        return value

    def node(
        self, operator: str, operands: Sequence[Operand], outputs: int, attributes: Any
    ) -> list[ir.Value]:
        inputs = [x if x is None or isinstance(x, ir.Value) else self.constant(x) for x in operands]
        results = [ir.Value(name=self.name(operator.lower())) for _ in range(outputs)]
        self.graph.append(ir.node(operator, inputs, attributes, outputs=results, name=self.name(operator)))
        return results

    def __call__(self, operator: str, *operands: Operand, **attributes: Any) -> ir.Value:
        """The result of an operator that has one."""
        return self.node(operator, operands, 1, attributes)[0]

    def inline(self, graph: ir.Graph, *inputs: ir.Value) -> list[ir.Value]:
        """A copy of `graph`'s nodes. All copies share one set of its weights."""
        for name, weight in graph.initializers.items():
            if weight not in self._shared and weight.const_value is not None:
                self._shared[weight] = self.constant(weight.const_value.numpy(), name)
        values = self._shared | dict(zip(graph.inputs, inputs, strict=True))
        for node in graph:
            operands = [None if value is None else values[value] for value in node.inputs]
            results = self.node(node.op_type, operands, len(node.outputs), node.attributes)
            values.update(zip(node.outputs, results, strict=True))
        return [values[output] for output in graph.outputs]
