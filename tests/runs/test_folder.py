import errno
import json
import os
import shutil
from pathlib import Path

import pytest
import torch

import fastkge
from fastkge.runs import sealed
from fastkge.runs.folder import RunFolder
from tests.harness.graphs import MODELS, ring, ring_triples

QUICK = {"model": "complex", "dim": 8, "epochs": 2, "device": "cpu"}
STORED = Path(__file__).parent / "format-1"
FILES = ["run.json", "metrics.json", "weights.safetensors", "entities.parquet", "triples.safetensors"]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    fastkge.train(ring(), out=folder, **QUICK)
    return folder


@pytest.fixture
def folder(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "run")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != ".lock"}


@pytest.mark.parametrize("name", MODELS)
def test_a_run_opens_as_it_was_after_its_source_is_gone(name, tmp_path):
    source = tmp_path / "graph.tsv"
    source.write_text("".join("\t".join(triple) + "\n" for triple in ring_triples()))
    run = fastkge.train(source, out=tmp_path / "run", epochs=1, **MODELS[name])
    source.unlink()
    opened = fastkge.load_run((tmp_path / "run").rename(tmp_path / "moved"))
    torch.testing.assert_close(opened.model.state_dict(), run.model.state_dict(), rtol=0, atol=0)
    assert (opened.settings, opened.history, opened.result) == (run.settings, run.history, run.result)
    assert opened.evaluate()["mrr"] == run.result["mrr"]


def test_a_run_holds_curves_and_no_pickle(folder):
    assert (folder / "curves.png").read_bytes().startswith(b"\x89PNG")
    assert {Path(name).suffix for name in contents(folder)} == {".json", ".safetensors", ".parquet", ".png"}


def test_a_run_from_a_gpu_opens_and_resumes_without_one(folder):
    manifest = sealed.read_record(folder / "run.json")
    manifest["settings"] |= {"device": "cuda:7", "backend": "triton"}
    sealed.write_record(folder / "run.json", manifest)
    tensors, progress = sealed.read_tensors(folder / "checkpoint.safetensors")
    tensors["generator.cuda"] = tensors.pop("generator.cpu")[:16]
    sealed.write_tensors(folder / "checkpoint.safetensors", tensors, progress)
    assert fastkge.load_run(folder, device="cpu").model.backend == "cpu"
    assert fastkge.train(out=folder, resume=True, device="cpu", backend="auto").result["backend"] == "cpu"


@pytest.mark.parametrize("name", ["sdformer", "complex"])
def test_a_stored_run_of_format_1_opens_and_resumes(name, tmp_path):
    """These folders are never written again: every version must read them."""
    expected = json.loads((STORED / "expected.json").read_text())[name]
    folder = shutil.copytree(STORED / name, tmp_path / name)
    run = fastkge.load_run(folder)
    assert run.score(ring_triples()[:4]) == pytest.approx(expected["scores"], abs=1e-4)
    assert run.evaluate()["mrr"] == pytest.approx(expected["mrr"])
    assert len(run.history) == 1
    assert [row["epoch"] for row in fastkge.train(out=folder, resume=True).history] == [1, 2]


def test_a_newer_format_is_refused(folder):
    sealed.write_record(folder / "run.json", sealed.read_record(folder / "run.json") | {"format": 2})
    with pytest.raises(fastkge.UserError, match="format 2, which needs a newer fastkge"):
        fastkge.load_run(folder)


def alter(content):
    place = (
        max(content.rfind(digit) for digit in (b"0,", b"1,", b"2,"))
        if content[:1] == b"{"
        else len(content) - 9
    )
    return content[:place] + bytes([content[place] ^ 4]) + content[place + 1 :]


@pytest.mark.parametrize(
    "damage", [alter, lambda content: content[:-20], lambda content: b""], ids=["bit", "cut", "0"]
)
@pytest.mark.parametrize("name", [*FILES, "checkpoint.safetensors"])
def test_a_truncated_or_altered_file_is_refused_by_name(folder, name, damage):
    (folder / name).write_bytes(damage((folder / name).read_bytes()))
    with pytest.raises(fastkge.UserError, match=f"{name} is truncated or altered"):
        fastkge.load_run(folder) if name in FILES else fastkge.train(out=folder, resume=True)


def test_a_run_is_replaced_only_when_asked_and_other_files_stay(folder):
    (folder / "notes.txt").write_text("mine")
    before = contents(folder)
    with pytest.raises(fastkge.UserError, match="already holds a run"):
        fastkge.train(ring(), out=folder, **QUICK)
    with pytest.raises(fastkge.UserError, match="no-such-file"):
        fastkge.train(folder / "no-such-file", out=folder, overwrite=True, **QUICK)
    assert contents(folder) == before
    fastkge.train(ring(), out=folder, overwrite=True, **QUICK | {"dim": 6})
    assert fastkge.load_run(folder).settings.dim == 6
    assert (folder / "notes.txt").read_text() == "mine"


def test_resuming_a_run_whose_checkpoint_was_removed_keeps_its_weights(folder):
    (folder / "checkpoint.safetensors").unlink()
    before = contents(folder)
    with pytest.raises(fastkge.UserError, match="no checkpoint"):
        fastkge.train(ring(), out=folder, resume=True, **QUICK)
    assert contents(folder) == before


@pytest.mark.parametrize("name", ["metrics.json", "run.json"])
def test_someone_elses_file_of_the_same_name_is_never_replaced(tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(fastkge.UserError, match=name):
        fastkge.train(ring(), out=tmp_path, overwrite=True, **QUICK)
    assert contents(tmp_path) == {name: b"{}"}


@pytest.mark.parametrize("how", ["resume", "overwrite"])
def test_two_writers_cannot_share_a_run(folder, how):
    before = contents(folder)
    with RunFolder(folder).writing(), pytest.raises(fastkge.UserError, match="another process is writing"):
        fastkge.train(ring(), out=folder, **{how: True}, **QUICK)
    assert contents(folder) == before


@pytest.mark.parametrize("room", range(7, 11))
def test_a_full_disk_leaves_the_last_checkpoint(tmp_path, monkeypatch, room):
    synced = []

    def fsync(descriptor):
        synced.append(descriptor)
        if len(synced) > room:
            os.ftruncate(descriptor, 10)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(fastkge.UserError, match=r"cannot write .*No space left"):
        fastkge.train(ring(), out=tmp_path, checkpoint_seconds=0, **QUICK)
    assert RunFolder(tmp_path).checkpoint().progress.steps >= 1
    assert fastkge.load_run(tmp_path).evaluate()["mrr"] > 0
    assert not list(tmp_path.glob("*.partial"))


def test_weights_are_saved_before_the_final_evaluation(tmp_path, monkeypatch, trained):
    monkeypatch.setattr(fastkge.Run, "evaluate", lambda run, split, team: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        fastkge.train(ring(), out=tmp_path, **QUICK)
    assert contents(tmp_path)["weights.safetensors"][-64:] == contents(trained)["weights.safetensors"][-64:]
