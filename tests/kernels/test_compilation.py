"""The launches of real steps compile and fit. `make kernel-report` covers every shape and target."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.harness.compiler import Resources, faults

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("step", "target", "precision"),
    [
        ("sdformer-paper-fb15k-237", 90, "bf16"),
        ("sdformer-paper-wn18rr", 80, "bf16"),
        ("transh-lifted", 86, "fp32"),
    ],
)
def test_a_real_step_compiles_fits_and_runs_on_tensor_cores(step, target, precision):
    options = f"--groups STEPS --match {step} --targets {target} --precisions {precision}".split()
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.harness.kernel_report", *options]
    report = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert report.returncode == 0, report.stdout + report.stderr
    assert "MMA" in report.stdout


def test_a_launch_that_does_not_fit_is_at_fault():
    launch = Resources("kernel", (1, 70_000), 4, 255, 16, 120_000, True, "")
    assert len(faults(launch, 86, may_spill=False)) == 4
    assert faults(launch, 90) == ["multiplies without tensor cores", "exceeds the grid limit"]
