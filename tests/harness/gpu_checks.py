"""The single checks that `gpu_check` runs, one a process. Each prints its figures as a line of JSON."""

import json
import os
import platform
import shutil
import subprocess
import sys
from functools import partial

import torch
import triton

from tests.harness import cases
from tests.harness.devices import DEVICE

TRAINING = {
    "sdformer": {"model": "sdformer", "max_steps": 400},
    "sdformer-per-query": {"candidates": "per-query", "negatives": 100, "mask_known": True, "max_steps": 400},
    "complex-lifted": {"model": "complex", "lift": 16, "negatives": 128, "max_steps": 800},
    "complex-by-rows": {"model": "complex", "negatives": 128, "row_updates": True, "max_steps": 800},
}


def numbers(case):
    """The largest error against the float64 reference in each precision."""
    errors, failures = {}, []
    for precision in case.precisions:
        try:
            errors[precision] = cases.check(case, "auto", precision, DEVICE)
        except AssertionError as failure:
            failures.append(str(failure))
    assert not failures, failures
    return errors


def training(settings):
    """A real run on `family`: it must learn, and as well with a CUDA graph as without."""
    import fastkge

    graphed, ungraphed, again = (
        fastkge.train("family", **settings, cuda_graph=graph).result for graph in (True, False, True)
    )
    figures = {
        "backend": graphed["backend"],
        "mrr": graphed["mrr"],
        "mrr_ungraphed": ungraphed["mrr"],
        "repeats_bit_for_bit": (graphed["loss"], graphed["grad_norm"]) == (again["loss"], again["grad_norm"]),
    }
    assert graphed["mrr"] > 0.3, figures
    assert abs(graphed["mrr"] - ungraphed["mrr"]) < 0.05, figures
    return figures


def case_checks(group):
    return {f"numbers {case}": partial(numbers, case) for case in cases.collect(group, backend="triton")}


def plan(first, corners):
    describe = ["git", "describe", "--always", "--dirty", "--abbrev=12"]
    commit = shutil.which("git") and subprocess.run(describe, capture_output=True, text=True).stdout.strip()
    card = torch.cuda.get_device_properties(DEVICE) if DEVICE.type == "cuda" else None
    machine = {
        "card": card and f"{card.name} (sm_{card.major}{card.minor})",
        "commit": commit or "unknown: not a git checkout",
        "python": platform.python_version(),
        "torch": torch.__version__,
        "triton": triton.__version__,
        "cuda": torch.version.cuda,
    }
    # Compiling takes most of the time, so checks run side by side, with 8 GB of the card for each.
    workers = max(1, min(os.cpu_count(), card.total_memory // (8 << 30) if card else 1))
    return {"machine": machine, "workers": workers, "first": list(first), "corners": list(corners)}


def main(name):
    trainings = {f"training {title}": partial(training, settings) for title, settings in TRAINING.items()}
    first, corners = trainings | case_checks("REAL"), case_checks("SUPPORTED")
    print(json.dumps(plan(first, corners) if name == "plan" else (first | corners)[name]()))


if __name__ == "__main__":
    main(sys.argv[1])
