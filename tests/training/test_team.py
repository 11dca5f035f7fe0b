"""Jobs of two processes on gloo, which talk over the loopback interface only."""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fastkge
from fastkge.runs.folder import RunFolder
from tests.harness.graphs import MODELS, ring, ring_triples

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="finds the processes through /proc")

ROOT = Path(__file__).parents[2]
COMMON = {"max_steps": 20, "batch_size": 16, "negatives": 10, "precision": "fp32", "device": "cpu"}
RECIPES = {
    "rows": MODELS["complex-lifted"] | COMMON | {"query_drop": 0, "row_updates": True, "mask_known": True},
    "dense": MODELS["transe"] | COMMON,
    "per-query": MODELS["distmult"]
    | COMMON
    | {"query_drop": 0, "candidates": "per-query", "loss": "sigmoid"},
}
# SDFormer's batch norm sees only a process's part of the batch, so it is not compared with one process.
SCRIPT = """
import json, os, sys, torch, fastkge
torch.distributed.init_process_group("gloo")
for name, settings in json.loads(sys.argv[1]).items():
    run = fastkge.train("ring.tsv", out=name, **settings)
    torch.save(run.model.state_dict(), f"{name}-{os.environ['RANK']}.pt")
torch.distributed.destroy_process_group()
"""


def torchrun(folder, *arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    paths = os.pathsep.join(str(ROOT / part) for part in (".", "kernels", "export"))
    launcher = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    return subprocess.Popen(
        [sys.executable, *launcher.split(), "--local-addr", "127.0.0.1", *arguments],
        cwd=folder,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": paths, "OMP_NUM_THREADS": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(job):
    out, err = job.communicate(timeout=180)
    assert job.returncode == 0, err
    return out


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("team")
    (folder / "ring.tsv").write_text("".join("\t".join(triple) + "\n" for triple in ring_triples()))
    (folder / "job.py").write_text(SCRIPT)
    finish(torchrun(folder, "job.py", json.dumps(RECIPES | {"sdformer": MODELS["sdformer"] | COMMON})))
    return folder


def test_two_processes_train_and_evaluate_as_one_does(folder):
    for name, settings in RECIPES.items():
        alone, together = fastkge.train(ring(), **settings), fastkge.load_run(folder / name, device="cpu")
        torch.testing.assert_close(together.model.state_dict(), alone.model.state_dict(), rtol=0, atol=1e-4)
        for key in ("loss", "grad_norm", "steps"):
            assert together.result[key] == pytest.approx(alone.result[key], rel=1e-4)
        assert together.result["mrr"] == together.evaluate()["mrr"]
    for name in [*RECIPES, "sdformer"]:
        first, second = (torch.load(folder / f"{name}-{rank}.pt") for rank in (0, 1))
        torch.testing.assert_close(first, second, rtol=0, atol=0)

    shared_out = json.loads(
        finish(torchrun(folder, "-m", "fastkge", "eval", "rows", "--json", "--device", "cpu"))
    )
    whole = fastkge.load_run(folder / "rows", device="cpu").evaluate()
    assert shared_out | {"eval_seconds": 0} == whole | {"eval_seconds": 0}


def test_killing_a_process_ends_the_job_and_resume_continues_it(tmp_path):
    command = "-m fastkge train --out run --model transe --dim 8 --device cpu --epochs 12 --resume --json"
    job = torchrun(tmp_path, *command.split(), "--set", "patience=0")
    assert any(line.startswith("epoch 2") for line in job.stderr)
    workers = Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text().split()
    os.kill(int(workers[-1]), signal.SIGKILL)
    job.communicate(timeout=60)
    assert job.returncode != 0
    assert 1 <= len(RunFolder(tmp_path / "run").checkpoint().progress.history) < 12

    result = json.loads(finish(torchrun(tmp_path, *command.split())))
    history = fastkge.load_run(tmp_path / "run").history
    assert [row["epoch"] for row in history] == list(range(1, 13))
    assert result["steps"] == history[-1]["steps"]
