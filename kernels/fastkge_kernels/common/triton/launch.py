"""The one way a Triton kernel is launched, and the device facts that tiles are chosen from.

Importing this module imports Triton, so operations import it only once their Triton backend is called.
"""

from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from fastkge_kernels.common.triton.tiles import INTERPRETED


class DeviceLimits(NamedTuple):
    shared_bytes: int  # shared memory that one program may use
    multiprocessors: int
    capability: int  # 90 for sm_90


@cache
def device_limits(device: torch.device) -> DeviceLimits:
    if INTERPRETED:
        # Few multiprocessors, so that small test shapes reach both split and unsplit reductions.
        return DeviceLimits(shared_bytes=101_376, multiprocessors=4, capability=86)
    with on_device(device):
        driver = triton.runtime.driver.active
        facts = driver.utils.get_device_properties(driver.get_current_device())
        capability = driver.get_current_target().arch
    return DeviceLimits(facts["max_shared_mem"], facts["multiprocessor_count"], capability)


def launch(kernel: Any, grid: tuple[int, ...], device: torch.device, *args: Any, **meta: Any) -> None:
    """Run `kernel[grid](*args, **meta)` on `device`, which need not be the current one."""
    with on_device(device):
        kernel[grid](*args, **meta)


def on_device(device: torch.device) -> AbstractContextManager[object]:
    """The context in which kernels run on `device`. Raises if they cannot."""
    if device.type == "cuda":
        return torch.cuda.device(device)
    # Triton's own library is wrapped when it is first imported, perhaps before the variable was set.
    if not INTERPRETED or isinstance(tl.sum, triton.JITFunction):
        raise RuntimeError(
            f"the triton backend runs on {device.type} tensors only through Triton's interpreter: "
            "set TRITON_INTERPRET=1 before Python starts, or use the torch backend"
        )
    return nullcontext()
