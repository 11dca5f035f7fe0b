"""The metrics as ONNX operators: queries q [B, d], normals w [B, d], entities e [M, d], to scores [B, M].

    dot   offset[e] + q·e
    l2    offset[e] − ‖q − P e‖²
    l1    offset[e] − ‖q − P e‖₁

`P e = e − (w·e) w`, or `e` where there are no normals. `offset` [M] is the margin plus the bias.
"""

import onnx_ir as ir

from fastkge_export.writer.builder import Builder, integers

_FLOAT = ir.DataType.FLOAT


def dot(op: Builder, q: ir.Value, w: ir.Value | None, e: ir.Value, offset: ir.Value | None) -> ir.Value:
    return op("Gemm", q, e, *([] if offset is None else [offset]), transB=1)


def l2(op: Builder, q: ir.Value, w: ir.Value | None, e: ir.Value, offset: ir.Value | None) -> ir.Value:
    """`−‖q − P e‖² = 2 (P q)·e − ‖e‖² − ‖q‖² + (2 − ‖w‖²) (w·e)²`"""
    axis = op.constant(integers(1))
    lengths = op("ReduceSumSquare", e, axis, keepdims=0)
    per_entity = op("Sub", 0.0 if offset is None else offset, lengths)
    projected = q if w is None else op("Sub", q, op("Mul", op("ReduceSum", op("Mul", q, w), axis), w))
    products = op("Gemm", projected, e, alpha=2.0, transB=1)
    scores = op("Sub", op("Add", products, per_entity), op("ReduceSumSquare", q, axis))
    if w is None:
        return scores
    along = op("Gemm", w, e, transB=1)
    factor = op("Sub", 2.0, op("ReduceSumSquare", w, axis))
    return op("Add", scores, op("Mul", factor, op("Mul", along, along)))


def l1(op: Builder, q: ir.Value, w: ir.Value | None, e: ir.Value, offset: ir.Value | None) -> ir.Value:
    """One query at a time, so that the differences are [M, d] and never [B, M, d]."""
    body = op.subgraph("one_query")
    difference = body("Sub", body.input(body.name("query"), _FLOAT, ["width"]), e)
    if w is not None:
        normal = body.input(body.name("normal"), _FLOAT, ["width"])
        along = body("MatMul", e, body("Unsqueeze", normal, integers(1)))
        difference = body("Add", difference, body("Mul", along, normal))
    distances = body("ReduceSum", body("Abs", difference), integers(1), keepdims=0)
    body.output(distances, body.name("distances"), _FLOAT, [body.name("chunk")])
    scanned = [q] if w is None else [q, w]
    distances = op("Scan", *scanned, body=body.graph, num_scan_inputs=len(scanned))
    return op("Sub", 0.0 if offset is None else offset, distances)


METRICS = {"dot": dot, "l2": l2, "l1": l1}
