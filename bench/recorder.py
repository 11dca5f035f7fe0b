"""The pytest plugin that writes the results file anew after every test."""

import importlib.metadata
import platform
import subprocess
from collections.abc import Generator
from pathlib import Path
from typing import Any

import cpuinfo  # type: ignore[import-untyped]
import pytest
import torch

from bench import results_file
from bench.results_file import Results, Row
from bench.roofline import peaks
from tests.harness.devices import DEVICE

ROW = pytest.StashKey[Row]()
_PACKAGES = ("torch", "triton", "numpy", "pyarrow", "onnxruntime", "onnxruntime-gpu", "pykeen")


def names(item: Any) -> tuple[str, str, str]:
    """A test's subject, work and contender."""
    given = item.callspec.params
    return item.path.stem.removeprefix("test_"), given["work"], given.get("contender", "fastkge")


def describe_machine() -> dict[str, Any]:
    processor = cpuinfo.get_cpu_info()
    cpu = processor.get("brand_raw", platform.machine())
    installed = {package.name: package.version for package in importlib.metadata.distributions()}
    return {
        "name": torch.cuda.get_device_name() if DEVICE.type == "cuda" else cpu,
        "device": DEVICE.type,
        "cpu": f"{cpu}, family {processor.get('family')}, {torch.backends.cpu.get_cpu_capability()}",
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
            row = item.stash.get(ROW, {})
            if call.excinfo:
                reason = str(call.excinfo.value) if report.skipped else call.excinfo.exconly()
                row = {report.outcome: " ".join(reason.split())[:200]}
            self._rows[" ".join(names(item))] = row | {"commit": self._commit}
            results_file.write(Results(self._machine, peaks(), self._rows), self._path)
        return report


def describe_commit() -> str:
    """`unknown` in a copy of the files that is no repository."""
    command = "git describe --always --dirty"
    done = subprocess.run(command, shell=True, cwd=Path(__file__).parent, capture_output=True, text=True)
    return done.stdout.strip() or "unknown"
