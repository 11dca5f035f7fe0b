"""What `export` refuses, and the size and memory of what it writes."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch

import fastkge
import fastkge_export
from fastkge.errors import UserError
from fastkge.exporting import export
from fastkge.models import BilinearModel
from fastkge_export import Predictor
from tests.export.exports import GRAPH, exported, nodes
from tests.harness.graphs import MODELS, build, random_graph, ring

PEAK_MEGABYTES = """
import re, sys
sys.path.insert(0, sys.argv[1])
from fastkge_export import Predictor
Predictor(sys.argv[2], "cpu", threads=1, max_cached_bytes=0).top_k(range(4), [0] * 4)
print(int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) >> 10)
"""


def test_lifted_complex_of_wn18rr_size_takes_under_8_mb_and_prints_nothing(tmp_path, capfd):
    sized = random_graph(40_943, 11, 86_835, 3134)
    labels = [f"{i:08}" for i in range(40_943)]
    graph = fastkge.Graph(labels, sized.relations, sized.train, sized.valid, sized.test)
    model = build({"model": "complex", "lift": 16}, graph)
    export(model, graph, tmp_path / "out")
    assert sum(file.stat().st_size for file in (tmp_path / "out").iterdir()) < 8_000_000
    assert not capfd.readouterr().out
    assert model.training
    assert model.entities.rows.requires_grad


@pytest.mark.parametrize(("limit", "widenings"), [({}, 1), ({"max_cached_bytes": 0}, 4)])
def test_a_call_widens_only_its_queries_when_the_table_is_cached(tmp_path, monkeypatch, limit, widenings):
    folder = exported("complex-lifted").folder
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "loaded.onnx")
    monkeypatch.setattr(onnxruntime, "SessionOptions", lambda: options)
    Predictor(folder, "cpu", **limit)
    layers = [node for node in nodes(tmp_path / "loaded.onnx") if node.op_type == "ConvTranspose"]
    assert len(layers) == 2 * widenings


def test_a_table_past_the_default_limit_is_reported(monkeypatch, caplog):
    folder = exported("complex-lifted").folder
    Predictor(folder, "cpu", max_cached_bytes=0)
    assert not caplog.text
    monkeypatch.setattr("fastkge_export.predictor._MAX_CACHED_BYTES", 0)
    Predictor(folder, "cpu")
    assert f"max_cached_bytes={150 * 256 * 4}" in caplog.text


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_l1_on_a_lifted_table_runs_in_less_memory_than_the_table(tmp_path):
    graph = random_graph(250_000, 2, 100, 10)
    export(build({"model": "transe", "distance": "l1", "lift": 16}, graph), graph, tmp_path / "out")
    command = [
        sys.executable,
        "-c",
        PEAK_MEGABYTES,
        Path(fastkge_export.__file__).parents[1],
        tmp_path / "out",
    ]
    peak = int(subprocess.run(command, capture_output=True, check=True).stdout)
    assert peak < json.loads((tmp_path / "out" / "manifest.json").read_text())["cached_bytes"] >> 20


class DiffersWhenExported(BilinearModel):
    def combine(self, entity, relation):
        return entity * relation + (0.01 if torch.compiler.is_exporting() else 0)


class BranchesOnValues(BilinearModel):
    def combine(self, entity, relation):
        return entity if entity.sum() > 0 else relation


@pytest.mark.parametrize(
    ("model", "message"), [(DiffersWhenExported, "differ from PyTorch's"), (BranchesOnValues, "cannot trace")]
)
def test_a_failed_export_leaves_nothing(tmp_path, capfd, model, message):
    with pytest.raises(UserError, match=message):
        export(model(150, 5, dim=8), GRAPH, tmp_path / "out")
    assert not list(tmp_path.iterdir())
    assert not capfd.readouterr().out


def test_a_nan_weight_is_refused(tmp_path):
    model = build(MODELS["complex"], GRAPH)
    model.relations.data[3, 0] = np.nan
    with pytest.raises(UserError, match="relations holds NaN"):
        export(model, GRAPH, tmp_path / "out")


def test_another_graph_is_refused(tmp_path):
    with pytest.raises(UserError, match="the graph has 24 and 4"):
        export(build(MODELS["complex"], GRAPH), ring(), tmp_path / "out")


def test_a_folder_that_holds_files_is_left_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(UserError, match="already exists"):
        export(build(MODELS["complex"], GRAPH), GRAPH, tmp_path)
    assert [file.name for file in tmp_path.iterdir()] == ["notes.txt"]


def test_a_missing_onnx_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(UserError, match=r"needs onnx: .* onnx or onnx-gpu extra"):
        export(build(MODELS["complex"], GRAPH), GRAPH, tmp_path / "out")
