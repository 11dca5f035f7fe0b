"""Could a CUDA graph hold this code, and how many launches does it make?"""

from contextlib import contextmanager
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from fastkge_kernels.ops.dropout import api as dropout

_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}


class NotCapturableError(AssertionError):
    pass


class _Launches(TorchDispatchMode):
    def __init__(self, refuse):
        super().__init__()
        self.refuse = refuse
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__
        if name in _INDEXING:
            refused = any(index is not None and index.dtype == torch.bool for index in args[1])
        else:
            refused = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags)
        if self.refuse and (refused or name == "lift_fresh"):
            raise NotCapturableError(
                f"{func} moves a value to or from the host, or its shape depends on data"
            )
        if func.namespace == "aten" and not func.is_view and name not in _ALLOCATIONS:
            self.names.append(name)
        return func(*args, **kwargs)


@contextmanager
def capture(execute=True, refuse=True):
    """Refuse what a CUDA graph cannot hold, and yield the list of launches, aten and Triton alike."""
    from triton.runtime.jit import KernelInterface

    mode = _Launches(refuse)
    with_grid = KernelInterface.__getitem__

    def counted(kernel, grid):
        def run(*args, **kwargs):
            mode.names.append(f"triton:{kernel.fn.__name__}")
            if execute:
                with _disable_current_modes():  # the interpreter copies its arguments
                    with_grid(kernel, grid)(*args, **kwargs)

        return run

    # Masks are drawn as on a GPU, whatever the device here.
    as_on_a_gpu = mock.patch.dict(dropout._BACKENDS, cpu=dropout._BACKENDS["torch"])
    with mock.patch.object(KernelInterface, "__getitem__", counted), as_on_a_gpu, mode:
        yield mode.names
