import gc
from collections.abc import Iterator

import pytest
import torch
from pytest_benchmark.fixture import BenchmarkFixture

import fastkge
from bench import workloads
from bench.allocator import reuse_freed_memory
from bench.contenders import COMPILED
from bench.measure import Measure
from bench.recorder import ROWS, SHARED, names
from bench.roofline import peaks
from bench.targets import has_own_target, is_main
from tests.harness.devices import DEVICE


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--targets-only", action="store_true", help="the main targets, most telling first")
    parser.addoption("--eager-only", action="store_true", help="no torch.compile, which is slow to start")
    parser.addoption("--tiny", action="store_true", help="one tiny row of each suite, to see that it runs")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    items[:] = [item for item in items if names(item)[1].startswith("tiny") == config.getoption("tiny")]
    if config.getoption("targets_only"):
        main = [item for item in items if is_main(*names(item), DEVICE.type)]
        items[:] = sorted(main, key=lambda item: not names(item)[1].startswith("sdformer-128"))


@pytest.fixture(autouse=True)
def _same_start() -> Iterator[None]:
    reuse_freed_memory()
    peaks()
    torch.manual_seed(0)
    yield
    torch.backends.cudnn.benchmark = torch.backends.cudnn.allow_tf32 = False
    torch.set_float32_matmul_precision("highest")
    torch.compiler.reset()
    gc.collect()


@pytest.fixture
def compiled(request: pytest.FixtureRequest) -> list[str]:
    """The compiled baselines, for the work of a main target."""
    return COMPILED if is_main(*names(request.node)) and not request.config.getoption("eager_only") else []


@pytest.fixture
def measure(request: pytest.FixtureRequest, benchmark: BenchmarkFixture) -> Measure:
    subject, work = names(request.node)
    benchmark.group = subject
    rounds, turn = (7, 0.4) if has_own_target(subject, work) and DEVICE.type == "cpu" else (5, 0.1)
    if request.config.getoption("tiny"):
        rounds, turn = 1, 0
    return Measure(benchmark, request.node.stash.setdefault(ROWS, {}), rounds, turn)


@pytest.fixture
def graph(work: str, request: pytest.FixtureRequest) -> fastkge.Graph:
    found, name = workloads.graph_for(work)
    request.node.stash[SHARED] = {"graph": name}
    return found
