"""The two ONNX files, run by ONNX Runtime with no Predictor around them."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

from fastkge.evaluation import rank_metrics
from fastkge_export.answers import both_directions
from tests.export.exports import GRAPH, NAMES, exported, nodes, random_queries

# Operators that ONNX Runtime's docs/OperatorKernels.md (commit 008eeb96) lists for CUDAExecutionProvider with
# a range of versions that includes opset 18.
CUDA_OPERATORS = {
    *("Abs", "Add", "Cast", "Clip", "Concat", "Conv", "ConvTranspose", "Div", "Erf", "Expand", "Gather"),
    *("Gemm", "LayerNormalization", "Less", "MatMul", "Mul", "Neg", "ReduceL2", "ReduceSum"),
    *("ReduceSumSquare", "Relu", "Reshape", "Scan", "ScatterND", "Shape", "Sigmoid", "Slice", "Softmax"),
    *("Split", "Squeeze", "Sub", "Tanh", "TopK", "Transpose", "Unsqueeze", "Where"),
}


def session(name, file="model.onnx"):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(exported(name).folder / file, options, ["CPUExecutionProvider"])


@pytest.mark.parametrize("name", NAMES)
def test_scores_match_pytorch_at_any_batch_size(name):
    graph = session(name)
    for batch in (1, 7, 512):
        entities, relations = random_queries(batch)
        (found,) = graph.run(["scores"], {"entity": entities, "relation": relations})
        with torch.no_grad():
            expected = exported(name).run.model.scores(torch.tensor(entities), torch.tensor(relations))
        np.testing.assert_allclose(found, expected.numpy(), rtol=0, atol=1e-4, strict=True)


@pytest.mark.parametrize("name", NAMES)
def test_metrics_from_the_scores_equal_those_of_eval(name):
    known = both_directions(np.concatenate([GRAPH.train, GRAPH.valid, GRAPH.test]), 5)
    rows = both_directions(GRAPH.test, 5).astype(np.int64)
    (scores,) = session(name).run(None, {"entity": rows[:, 0], "relation": rows[:, 1]})
    ranks = []
    for row, query in zip(scores, rows, strict=True):
        rivals = np.delete(row, known[(known[:, :2] == query[:2]).all(1), 2])
        ranks.append(1 + (rivals > row[query[2]]).sum() + (rivals == row[query[2]]).sum() / 2)
    expected = exported(name).run.evaluate()
    del expected["eval_seconds"]
    assert rank_metrics(np.array(ranks)) == expected


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("file", ["model.onnx", "top_k.onnx"])
def test_graphs_are_valid_and_the_cuda_provider_has_their_operators(name, file):
    path = exported(name).folder / file
    onnx.checker.check_model(path, full_check=True)
    assert [(opset.domain, opset.version) for opset in onnx.load(path).opset_import] == [("", 18)]
    assert {node.op_type for node in nodes(path)} <= CUDA_OPERATORS


@pytest.mark.parametrize("name", [name for name in NAMES if "sdformer" in name])
def test_batch_norm_is_folded(name):
    found = nodes(exported(name).folder / "model.onnx")
    makers = {output: node.op_type for node in found for output in node.output}
    assert "BatchNormalization" not in makers.values()
    assert {makers[node.input[0]] for node in found if node.op_type == "Relu"} == {"Conv", "Gemm"}


def test_top_k_needs_no_known_answers_and_leaves_out_those_given():
    inputs = dict(zip(("entity", "relation"), random_queries(2), strict=True))
    (scores,) = session("complex").run(None, inputs)
    order, graph = np.argsort(-scores), session("complex", "top_k.onnx")
    best, ids = graph.run(["scores", "ids"], inputs | {"k": np.array([4])})
    np.testing.assert_array_equal(ids, order[:, :4])
    np.testing.assert_array_equal(best, np.take_along_axis(scores, ids, 1))
    (ids,) = graph.run(["ids"], inputs | {"k": np.array([2]), "known": np.array([[1, order[1, 0]]])})
    np.testing.assert_array_equal(ids, [order[0, :2], order[1, 1:3]])


@pytest.mark.parametrize(("entity", "relation"), [(-1, 0), (150, 0), (0, -1), (0, 10)])
def test_an_id_out_of_range_fails_inside_the_graph(entity, relation):
    with pytest.raises(InvalidArgument, match="out of data bounds"):
        session("distmult").run(None, {"entity": np.array([entity]), "relation": np.array([relation])})


def test_labels_are_json_lists_in_id_order():
    folder = exported("complex").folder
    assert json.loads((folder / "entities.json").read_text()) == list(GRAPH.entities)
    assert json.loads((folder / "relations.json").read_text()) == list(GRAPH.relations)
