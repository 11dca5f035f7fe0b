import multiprocessing
import os
import random
import signal
import time

import pytest
import torch

import fastkge
from fastkge.runs.folder import RunFolder
from fastkge.training.signals import Interrupted
from tests.harness.graphs import MODELS, ring, ring_triples

RECIPE = {"epochs": 3, "batch_size": 32, "negatives": 8, "mask_known": True, "device": "cpu"}


def outcome(folder):
    """All that a finished run holds, but for how long it took."""
    run, checkpoint = fastkge.load_run(folder, device="cpu"), RunFolder(folder).checkpoint()
    tensors = checkpoint.state | run.model.state_dict(prefix="best.")
    records = [{k: v for k, v in row.items() if "seconds" not in k} for row in [*run.history, run.result]]
    return {name: tensor.numpy().tobytes() for name, tensor in tensors.items()}, records


def signal_at(step, number):
    return lambda done, planned: done == step and signal.raise_signal(number)


@pytest.fixture
def threads(request, monkeypatch):
    """With several, even the smallest work is shared out."""
    before = torch.get_num_threads()
    monkeypatch.setattr("fastkge_kernels.common.cpu.launch._LEAST_WORK", 1)
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("name", ["sdformer", "complex-lifted"])
@pytest.mark.parametrize(
    ("rows", "precision", "threads"),
    [(False, "int16", 3), (False, "bf16", 1), (True, "fp32", 3)],
    indirect=["threads"],
)
def test_a_run_that_signals_stop_resumes_bit_for_bit(name, rows, precision, threads, tmp_path):
    settings = MODELS[name] | RECIPE | {"row_updates": rows, "precision": precision}
    per_epoch = fastkge.train(ring(), out=tmp_path / "whole", **settings).history[0]["steps"]
    handler = signal.getsignal(signal.SIGINT)
    for step, number in [(2, signal.SIGINT), (per_epoch, signal.SIGTERM), (2 * per_epoch + 1, signal.SIGINT)]:
        with pytest.raises(Interrupted, match=f"after step {step};"):
            fastkge.train(
                ring(), out=tmp_path / "broken", resume=True, on_step=signal_at(step, number), **settings
            )
        assert RunFolder(tmp_path / "broken").checkpoint().progress.steps == step
    assert signal.getsignal(signal.SIGINT) is handler
    for _ in range(2):  # resuming a finished run changes nothing
        fastkge.train(out=tmp_path / "broken", resume=True)
        assert outcome(tmp_path / "broken") == outcome(tmp_path / "whole")


def test_a_callback_that_fails_loses_no_epoch(tmp_path):
    with pytest.raises(ZeroDivisionError):
        fastkge.train(
            ring(), out=tmp_path, on_epoch=lambda row: 1 / (row["epoch"] - 2), **MODELS["transe"], **RECIPE
        )
    assert len(RunFolder(tmp_path).checkpoint().progress.history) == 2


def train_until_killed(folder, kill_at):
    """SIGKILL strikes before or after the `kill_at`-th call that changes the folder, or soon after it."""
    torch.set_num_threads(1)
    calls = 0

    def counted(change):
        def call(*args, **kwargs):
            nonlocal calls
            calls += 1
            if calls == kill_at and kill_at % 2:
                os.kill(os.getpid(), signal.SIGKILL)
            elif calls == kill_at:
                signal.signal(signal.SIGALRM, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
                signal.setitimer(signal.ITIMER_REAL, random.Random(kill_at).uniform(1e-5, 5e-3))
            return change(*args, **kwargs)

        return call

    os.fsync, os.replace = counted(os.fsync), counted(os.replace)
    fastkge.train(ring(), out=folder, resume=True, checkpoint_seconds=0, **MODELS["sdformer"], **RECIPE)
    if kill_at:
        time.sleep(1)


def test_sigkill_at_20_seeded_moments_never_costs_the_checkpoint(tmp_path):
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(
        ["fastkge.training.api", "fastkge.runs.curves", "torch._dynamo", "pytest"]
    )

    def exit_code(folder, kill_at):
        process = processes.Process(target=train_until_killed, args=(folder, kill_at))
        process.start()
        process.join(120)
        return process.exitcode

    assert exit_code(tmp_path / "whole", 0) == 0
    for moment in [1, 4, 7, *random.Random(0).sample(range(8, 95), 17)]:
        folder = tmp_path / str(moment)
        assert exit_code(folder, moment) == -signal.SIGKILL
        if moment > 10:  # the first checkpoint is in place
            assert RunFolder(folder).checkpoint().progress.steps >= (moment - 5) // 6
            assert fastkge.load_run(folder).evaluate()["mrr"] > 0
        assert exit_code(folder, 0) == 0
        assert outcome(folder) == outcome(tmp_path / "whole")
        assert not list(folder.glob("*.partial"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lr": 0.5}, "lr was 0.01 and is now 0.5"),
        ({"model": "distmult"}, "model was 'transe' and is now 'distmult'"),
        ({"data": ring_triples(25)}, "entities had 24 rows and now has 25"),
        ({"data": lambda: fastkge.load_graph(ring_triples(), seed=1)}, "other data: train"),
    ],
)
def test_resuming_with_other_settings_or_data_names_the_difference(tmp_path, change, message):
    fastkge.train(ring(), out=tmp_path, model="transe", lr=0.01, max_steps=1)
    with pytest.raises(fastkge.UserError, match=message):
        fastkge.train(out=tmp_path, resume=True, **change)
