"""The pytest plugin that writes the results file anew after every test."""

import importlib.metadata
import platform
import subprocess
from collections.abc import Generator
from pathlib import Path
from typing import Any

import cpuinfo
import pytest
import torch

from bench import results_file
from bench.results_file import Results, Row
from bench.roofline import TRAINING, peaks
from tests.harness.devices import DEVICE

ROWS = pytest.StashKey[dict[str, Row]]()
SHARED = pytest.StashKey[Row]()
"""What all of a test's rows have in common."""
_PACKAGES = (
    "torch",
    "triton",
    "numba",
    "numpy",
    "pyarrow",
    "onnxruntime",
    "onnxruntime-gpu",
    "pykeen",
    "torchbiggraph",
)


def names(item: Any) -> tuple[str, str]:
    """A test's subject and work."""
    return item.path.stem.removeprefix("test_"), item.callspec.params["work"]


def describe_machine() -> dict[str, Any]:
    processor = cpuinfo.get_cpu_info()
    cpu = processor.get("brand_raw", platform.machine())
    installed = {package.name: package.version for package in importlib.metadata.distributions()}
    return {
        "name": torch.cuda.get_device_name() if DEVICE.type == "cuda" else cpu,
        "device": DEVICE.type,
        "cpu": f"{cpu}, family {processor.get('family')}, {torch.backends.cpu.get_cpu_capability()}",
        "precision": TRAINING,
        "threads": torch.get_num_threads(),
        "versions": {"python": platform.python_version()}
        | {name: installed[name] for name in _PACKAGES if name in installed}
        | ({"cuda": torch.version.cuda} if DEVICE.type == "cuda" else {}),
    }


class Recorder:
    def __init__(self, path: Path, machine: dict[str, Any], rows: dict[str, Row]) -> None:
        self._path, self._machine, self._rows = path, machine, rows
        self._commit = describe_commit()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if call.when == "call" or (call.when == "setup" and call.excinfo):
            rows, prefix = item.stash.get(ROWS, {}), " ".join(names(item)) + " "
            if call.excinfo and not any("failed" in row for row in rows.values()):
                reason = str(call.excinfo.value) if report.skipped else call.excinfo.exconly()
                rows = {"fastkge": {report.outcome: " ".join(reason.split())[:200]}}
            # A ratio holds only within one run, so no earlier row of this work stays.
            self._rows = {key: row for key, row in self._rows.items() if not key.startswith(prefix)}
            shared = item.stash.get(SHARED, {}) | {"commit": self._commit}
            self._rows |= {prefix + contender: row | shared for contender, row in rows.items()}
            results_file.write(Results(self._machine, peaks(), self._rows), self._path)
        return report


def describe_commit() -> str:
    """`unknown` in a copy of the files that is no repository."""
    command = "git describe --always --dirty"
    done = subprocess.run(command, shell=True, cwd=Path(__file__).parent, capture_output=True, text=True)
    return done.stdout.strip() or "unknown"
