"""The checks of every operation's arguments. Each names the argument."""

from collections.abc import Sequence

import torch
from torch import Tensor


def check_choice(name: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}")


def check_tensor(
    name: str, tensor: Tensor | None, shape: Sequence[int], device: torch.device, *dtypes: torch.dtype
) -> None:
    """An optional argument has this shape and device, and one of `dtypes` (by default, any float)."""
    if tensor is None:
        return
    if tensor.shape != tuple(shape):
        raise ValueError(f"{name} must have shape {list(shape)}, not {list(tensor.shape)}")
    if not (tensor.dtype in dtypes if dtypes else tensor.is_floating_point()):
        wanted = " or ".join([str(dtype).removeprefix("torch.") for dtype in dtypes]) or "floating point"
        raise ValueError(f"{name} must be {wanted}, not {tensor.dtype}")
    if tensor.device != device:
        raise ValueError(f"{name} must be on {device} with the other arguments, not on {tensor.device}")


def check_ids(name: str, ids: Tensor | None, device: torch.device, *dtypes: torch.dtype) -> None:
    """An optional argument is a vector of any length, by default of int64."""
    if ids is not None:
        check_tensor(name, ids, (ids.numel(),), device, *(dtypes or (torch.int64,)))


def check_span(name: str, lowest: int, highest: int, count: int, error: type[Exception] = IndexError) -> None:
    if lowest < 0 or highest >= count:
        raise error(f"{name} must be from 0 to {count - 1}, but range from {lowest} to {highest}")


def check_range(name: str, ids: Tensor | None, count: int, error: type[Exception] = IndexError) -> None:
    """This one reads the values, so it belongs where that waits for no device."""
    if ids is not None and ids.numel():
        check_span(name, int(ids.min()), int(ids.max()), count, error)
