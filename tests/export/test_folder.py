"""Exports as stored data. Never rewrite one under stored/: add a folder for each new format."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import fastkge_export
from fastkge_export import ExportError, Predictor
from fastkge_export.folder import FORMAT
from tests.export.exports import STORED, exported

SERVE = """
import json, sys
sys.path.insert(0, sys.argv[1])
for name in ("torch", "onnx", "onnx_ir", "onnxscript", "pyarrow", "fastkge", "fastkge_kernels"):
    sys.modules[name] = None  # importing it now fails
from fastkge_export import Predictor
print(json.dumps(Predictor(sys.argv[2], "cpu", threads=1).predict(head="3", relation="1")))
"""


def test_an_export_is_served_where_importing_torch_fails():
    _, folder, predictor = exported("sdformer")
    command = [sys.executable, "-c", SERVE, Path(fastkge_export.__file__).parents[1], folder]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert json.loads(done.stdout) == predictor.predict(head="3", relation="1")
    assert not done.stderr


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_a_stored_export_of_every_format_still_gives_its_answers(version):
    folder = STORED.with_name(f"format-{version}")
    predictor = Predictor(folder, threads=1)
    for case in json.loads(folder.with_suffix(".json").read_text(encoding="utf-8")):
        expected = [
            answer | {"score": pytest.approx(answer["score"], abs=1e-4)} for answer in case["answers"]
        ]
        assert predictor.predict(**case["query"]) == expected


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(STORED, tmp_path / "copy")


@pytest.mark.parametrize("name", sorted(file.name for file in STORED.iterdir()))
def test_a_truncated_or_missing_file_is_refused_by_name(folder, name):
    content = (folder / name).read_bytes()
    (folder / name).write_bytes(content[:-3])
    with pytest.raises(ExportError, match=f"{name} is truncated or altered"):
        Predictor(folder)
    (folder / name).unlink()
    with pytest.raises(ExportError, match=f"cannot read .*{name}"):
        Predictor(folder)


def test_one_changed_bit_of_a_weight_is_refused(folder):
    content = bytearray((folder / "weights.bin").read_bytes())
    content[100] ^= 1
    (folder / "weights.bin").write_bytes(content)
    with pytest.raises(ExportError, match=r"weights\.bin is truncated or altered"):
        Predictor(folder)


def test_a_newer_format_is_refused(folder):
    (folder / "manifest.json").write_text(json.dumps({"format": FORMAT + 1}))
    with pytest.raises(ExportError, match=rf"manifest\.json has format {FORMAT + 1}.*upgrade"):
        Predictor(folder)
