"""The command line on `family`, the small default graph, where start-up is most of the time."""

from pathlib import Path

import pytest

import fastkge
from bench.measure import Measure

STEPS = 20


@pytest.fixture(scope="module")
def run(tmp_path_factory: pytest.TempPathFactory) -> Path:
    folder = tmp_path_factory.mktemp("commands") / "run"
    fastkge.train("family", out=folder, max_steps=2)
    return folder


@pytest.mark.parametrize("work", ["help", "inspect", f"train-{STEPS}-steps", "eval", "predict", "tiny-help"])
def test_command(work: str, measure: Measure, run: Path, tmp_path: Path) -> None:
    graph = fastkge.load_graph("family")
    arguments = {
        "help": ["--help"],
        "inspect": ["inspect", "family"],
        "train": [
            "train",
            "family",
            "--out",
            str(tmp_path / "run"),
            "--overwrite",
            "--max-steps",
            str(STEPS),
        ],
        "eval": ["eval", str(run)],
        "predict": ["predict", str(run), "--head", graph.entities[0], "--relation", graph.relations[0]],
    }[work.removeprefix("tiny-").split("-")[0]]
    measure.process(["-m", "fastkge", *arguments], rounds=9 if work == "help" else 3)


@pytest.mark.parametrize("work", [f"first-train-{STEPS}-steps"])
def test_first_run(work: str, measure: Measure, tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    """With no compiled kernel on disk."""
    for cache in ("NUMBA_CACHE_DIR", "TRITON_CACHE_DIR"):
        monkeypatch.setenv(cache, str(tmp_path / "cache"))
    arguments = ["train", "family", "--out", str(tmp_path / "run"), "--max-steps", str(STEPS)]
    measure.process(["-m", "fastkge", *arguments], rounds=1)
