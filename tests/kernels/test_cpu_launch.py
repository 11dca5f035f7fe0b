"""How CPU kernels are compiled, cached and run."""

import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode

import fastkge_kernels
from fastkge_kernels import BufferPool, Queries, gather, lift, plan_lift, top_k
from fastkge_kernels.common import buffers
from fastkge_kernels.common.cpu import target
from fastkge_kernels.common.cpu.launch import Own, Scratch, kernel
from fastkge_kernels.common.cpu.pointers import cut, lanes, whole
from tests.harness import cases
from tests.kernels.cases import score_loss

ROOT = Path(__file__).parents[2]
GATHER = "import torch, fastkge_kernels as k; print(k.gather(torch.arange(9.0), torch.tensor([4])).item())"


def python(*arguments, cwd=ROOT, **environment):
    kept = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
    done = subprocess.run(
        [sys.executable, *arguments], cwd=cwd, env=kept | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.mark.skipif(not target.AVX2, reason="needs a processor with AVX2")
def test_the_cases_pass_compiled_for_avx2_with_bounds_checks_on_1_and_3_threads():
    haswell = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma,+sse2"} if target.AVX512 else {}
    report = python("-m", "tests.harness.cpu_check", "SMALL", **haswell).stdout
    assert "checks passed; AVX2 True, AVX-512 False, bounds True" in report


@kernel
def touch(part, x, how, offset):
    if how == 0:
        x[offset] = 1.0
    elif how == 1:
        x[0] = x[offset]
    elif how == 2:
        x[whole(offset)] = 1.0
    else:
        x[cut(offset, 3)] = 1.0


@pytest.mark.parametrize(("how", "last"), [(0, 19), (1, 19), (2, 4), (3, 17)])
def test_bounds_checks_catch_an_access_one_past_either_end(how, last):
    memory = torch.zeros(60)
    touch[1](memory[20:40], how, last)
    for offset in (-1, last + 1):
        with pytest.raises(IndexError, match="touch reached outside"):
            touch[1](memory[20:40], how, offset)
    assert not memory[:20].any()
    assert not memory[40:].any()


@pytest.mark.parametrize("memory", [Scratch(16), Own(torch.zeros(2, 16))], ids=["scratch", "own"])
def test_a_part_may_not_reach_another_parts_memory(memory):
    touch[2](memory, 0, 15)
    with pytest.raises(IndexError):
        touch[2](memory, 0, 16)


@kernel
def copy(part, out, source, count):
    for at in lanes(count):
        out[at] = source[at]


def test_bf16_is_stored_as_pytorch_rounds_it():
    ties = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, torch.inf, -0.0, 3.4e38, torch.nan])
    full_nan = torch.tensor([-1, 0x7FFFFFFF], dtype=torch.int32).view(torch.float32)
    numbers = torch.cat([ties, full_nan, torch.randn(29)])
    out = torch.empty(37, dtype=torch.bfloat16)
    copy[1](out, numbers, 37)
    torch.testing.assert_close(out, numbers.bfloat16(), rtol=0, atol=0, equal_nan=True)


def test_a_kernel_leaves_the_callers_subnormal_numbers_alone():
    copy[1](torch.empty(1), torch.ones(1), 1)
    assert np.float32(1e-38) / np.float32(16) > 0


def test_numpy_integers_are_taken():
    assert top_k(Queries(torch.ones(1, 1)), torch.arange(5.0)[:, None], np.int64(2))[1].tolist() == [[4, 3]]


def test_fake_tensors_get_shapes_and_run_no_kernel():
    plan = plan_lift(4, 36, layers=1)
    with FakeTensorMode():
        assert lift(torch.empty(5, 4), [torch.empty(plan.layers[0].weight_shape)], plan).shape == (5, 36)


def test_python_threads_may_call_at_once():
    example, start = (
        score_loss.case("l2", "shared", "softmax", batch=70, entities=300, width=40, negatives=90),
        threading.Barrier(3),
    )
    inputs = cases.make_inputs(example, "cpu")

    def gradients(_):
        start.wait()
        return [cases.backward([example.call(inputs, "cpu", "int16")], inputs) for _ in range(10)]

    with ThreadPoolExecutor(3) as pool:
        found = [each for some in pool.map(gradients, range(3)) for each in some]
    torch.testing.assert_close(found, found[:1] * 30, rtol=1e-5, atol=1e-7)


def test_a_pool_hands_out_a_block_again_only_when_no_tensor_or_view_holds_it():
    with BufferPool().active():
        first = buffers.empty(256, 256)
        address, view = first.data_ptr(), first.detach()[3]
        del first
        assert buffers.empty(256, 256).data_ptr() != address
        held = buffers.empty(256, 256)
        del view
        assert buffers.empty(200, 256).data_ptr() == address != held.data_ptr()


def test_what_autograd_saved_is_not_handed_out():
    table, ids = torch.randn(9, 256, requires_grad=True), torch.arange(9).repeat(30)
    with BufferPool().active():
        with torch.inference_mode():
            gather(table, ids)
        loss = gather(table, ids).square().sum()
        gather(torch.zeros(9, 256), ids)
        loss.backward()
    torch.testing.assert_close(table.grad, 60 * table.detach())


@pytest.fixture
def read_only_install(tmp_path):
    """Files stand where the cache folders would go, which stops even root."""
    package = tmp_path / "site" / "fastkge_kernels"
    shutil.copytree(
        Path(fastkge_kernels.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__")
    )
    for folder in {path.parent for path in package.rglob("*.py")}:
        (folder / "__pycache__").touch()
    return package


def test_a_read_only_install_compiles_once_and_again_after_a_helper_changes(read_only_install, tmp_path):
    def gather_there():
        done = python(
            "-c",
            GATHER,
            cwd=read_only_install.parent,
            HOME=str(tmp_path),
            XDG_CACHE_HOME=str(tmp_path / "cache"),
        )
        assert done.stdout == "4.0\n"
        return done.stderr.count("compiling kernels")

    assert [gather_there(), gather_there()] == [1, 0]
    with (read_only_install / "common" / "cpu" / "pointers.py").open("a") as helper:
        helper.write("# changed\n")
    assert gather_there() == 1


@pytest.mark.skipif(sys.platform != "linux", reason="moves the cache folder by its environment variables")
def test_kernels_run_where_nothing_can_be_written(read_only_install):
    blocked = str(read_only_install / "__init__.py")
    done = python("-c", GATHER, cwd=read_only_install.parent, HOME=blocked, XDG_CACHE_HOME=blocked)
    assert done.stdout == "4.0\n"
    assert "set NUMBA_CACHE_DIR" in done.stderr
