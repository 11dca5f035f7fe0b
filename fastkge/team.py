"""The processes that `torchrun` started for one job, and what they exchange. One process is a team of one."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from fastkge.errors import UserError


@dataclass(frozen=True)
class Team:
    """Every member must make the same calls in the same order."""

    rank: int = 0
    size: int = 1

    @classmethod
    def launched(cls) -> "Team":
        if "TORCHELASTIC_RUN_ID" not in os.environ:
            return cls()
        return cls(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))

    @property
    def leads(self) -> bool:
        """The leader alone writes and prints."""
        return self.rank == 0

    @contextmanager
    def connected(self, device: torch.device) -> Iterator[None]:
        if self.size == 1 or dist.is_initialized():
            yield
            return
        if device.type == "cuda":
            torch.cuda.set_device(device)
        # Clocks, signals and ranks travel as CPU tensors, so that no GPU waits for them.
        dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
        yield
        dist.destroy_process_group()

    def share(self, count: int) -> slice:
        """This member's part of `count` things."""
        return slice(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def add_up(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            with _contact():
                dist.all_reduce(tensor)
        return tensor

    def average(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """The mean of each tensor over the team, in one exchange."""
        flat = self.add_up(torch.cat([tensor.reshape(-1) for tensor in tensors])).div_(self.size)
        parts = flat.split([tensor.numel() for tensor in tensors])
        return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]

    def concatenate(self, tensor: Tensor) -> Tensor:
        """Every member's tensor, all of one shape, in the order of their ranks."""
        if self.size == 1:
            return tensor
        whole = tensor.new_empty(self.size, *tensor.shape)
        with _contact():
            dist.all_gather(list(whole), tensor.contiguous())
        return whole.flatten(0, 1)

    def largest(self, *numbers: float) -> list[float]:
        if self.size == 1:
            return list(numbers)
        found: list[float] = self.concatenate(torch.tensor([numbers], dtype=torch.float64)).amax(0).tolist()
        return found

    def require_same(self, what: str, digest: bytes) -> None:
        own = torch.tensor([list(digest)])
        if (self.concatenate(own) != own).any():
            raise UserError(f"the processes of this job do not have the same {what}")


ALONE = Team()


@contextmanager
def _contact() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        reason = str(error).splitlines()[0]
        raise UserError(f"lost contact with another process of this job ({reason})") from error
