import gc
from collections.abc import Iterator

import pytest
import torch
from pytest_benchmark.fixture import BenchmarkFixture

import fastkge
from bench import workloads
from bench.measure import Measure
from bench.recorder import ROW, names
from bench.results_file import Row
from bench.roofline import peaks
from bench.targets import MAIN, OTHERS, is_main
from fastkge.training.allocator import reusing_freed_memory


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--targets-only", action="store_true", help="the main targets, most telling first")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "target: a row of one of the main targets")
    config.addinivalue_line("markers", "compiled: runs torch.compile, which is slow from a cold cache")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    for item in items:
        subject, work, contender = names(item)
        if is_main(subject, work):
            item.add_marker("target")
        if contender.endswith("compiled"):
            item.add_marker("compiled")
    if config.getoption("targets_only"):
        items[:] = sorted((item for item in items if item.get_closest_marker("target")), key=_urgency)


def _urgency(item: pytest.Item) -> tuple[int, bool]:
    """A run that is cut short should have a ratio for every target, and compiling is what takes time."""
    subject, work, contender = names(item)
    headline = work.startswith("sdformer-128")
    if contender.endswith("compiled"):
        stage = 4 if contender == "baseline-fp32-compiled" and subject == "steps" else 2 if headline else 3
    else:
        stage = int(subject == "steps" and (contender == "reference" or "fp32" in contender))
    return stage, not headline


@pytest.fixture(autouse=True)
def row(request: pytest.FixtureRequest) -> Iterator[Row]:
    """The test's row of the results. Each test starts from the same state."""
    peaks()
    torch.manual_seed(0)
    # Training sets the allocator so. It helps any PyTorch code, so every contender gets it.
    with reusing_freed_memory():
        yield request.node.stash.setdefault(ROW, {})
    torch.backends.cudnn.benchmark = torch.backends.cudnn.allow_tf32 = False
    torch.set_float32_matmul_precision("highest")
    if request.node.get_closest_marker("compiled"):
        torch.compiler.reset()
        gc.collect()


@pytest.fixture
def measure(request: pytest.FixtureRequest, benchmark: BenchmarkFixture, row: Row) -> Measure:
    subject, work, contender = names(request.node)
    benchmark.group = f"{subject} {work}"
    timed = [target for target in MAIN + OTHERS if (target.subject, target.work) == (subject, work)]
    if subject == "table_size":  # its rows are compared with one another
        return Measure(benchmark, row, True)
    # Only the serving targets compare with the reference's time.
    return Measure(benchmark, row, bool(timed) and (contender != "reference" or subject == "prediction"))


@pytest.fixture
def graph(work: str, row: Row) -> fastkge.Graph:
    found, row["graph"] = workloads.million() if "million" in work else workloads.fb15k_237()
    return found
