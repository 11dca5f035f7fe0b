"""The choice of provider, against a stand-in for onnxruntime-gpu that computes on the CPU."""

import sys

import onnxruntime
import pytest

from fastkge_export import ExportError, Predictor
from tests.export.exports import STORED

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
QUERY = {"head": "Paris", "relation": "near"}


def stand_in(monkeypatch, available, starts):
    """Returns a record of what was asked of ONNX Runtime."""
    asked = {"devices": [], "bound_runs": 0}

    class Binding(onnxruntime.IOBinding):
        def bind_output(self, name, device_type):
            asked["devices"].append(device_type)
            super().bind_output(name, "cpu")

    class Session(onnxruntime.InferenceSession):
        def __init__(self, path, options, providers, **rest):
            asked["providers"] = dict(providers)
            super().__init__(path, options, [CPU], **rest)

        def get_providers(self):
            return list(asked["providers"]) if starts else [CPU]

        def io_binding(self):
            return Binding(self)

        def run_with_iobinding(self, binding):
            asked["bound_runs"] += 1
            super().run_with_iobinding(binding)

    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: available)
    monkeypatch.setattr(onnxruntime, "InferenceSession", Session)
    return asked


@pytest.mark.parametrize("provider", ["auto", "cuda"])
def test_cuda_runs_with_bound_outputs_and_without_tf32(monkeypatch, provider):
    expected = Predictor(STORED, "cpu").predict(**QUERY)
    asked = stand_in(monkeypatch, [CUDA, CPU], starts=True)
    predictor = Predictor(STORED, provider)
    assert predictor.provider == "cuda"
    assert predictor.predict(**QUERY) == expected
    assert asked == {
        "providers": {CUDA: {"use_tf32": "0"}, CPU: {}},
        "devices": ["cuda"] * 2,
        "bound_runs": 1,
    }


@pytest.mark.parametrize(
    ("provider", "available", "starts"),
    [("cpu", [CUDA, CPU], True), ("auto", [CPU], True), ("auto", [CUDA, CPU], False)],
)
def test_the_cpu_is_named_when_it_runs(monkeypatch, provider, available, starts):
    asked = stand_in(monkeypatch, available, starts)
    predictor = Predictor(STORED, provider)
    assert predictor.provider == "cpu"
    assert predictor.predict(**QUERY)
    assert not asked["bound_runs"]


@pytest.mark.parametrize(
    ("available", "message"), [([CPU], "onnxruntime-gpu"), ([CUDA, CPU], "could not start")]
)
def test_asking_for_cuda_and_not_getting_it_is_an_error(monkeypatch, available, message):
    stand_in(monkeypatch, available, starts=False)
    with pytest.raises(ExportError, match=message):
        Predictor(STORED, "cuda")


def test_an_unknown_provider_is_an_error():
    with pytest.raises(ExportError, match="auto, cpu or cuda, not 'gpu'"):
        Predictor(STORED, "gpu")


def test_a_missing_runtime_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(ExportError, match="install onnxruntime"):
        Predictor(STORED)
