"""Every call of something that PyTorch does not promise to keep. Look here first when a release breaks."""

import torch
from torch import Tensor


def cpu_multiplies_bf16() -> bool:
    return torch.cpu._is_avx512_bf16_supported()


def cpu_has_vnni() -> bool:
    return torch.cpu._is_vnni_supported()


def onednn_product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` in float32 on a CPU. PyTorch's own goes to MKL, which leaves AVX-512 unused on AMD."""
    product: Tensor = torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")
    return product


def assert_in_graph(condition: Tensor, message: str) -> None:
    """An assertion that a traced graph can hold, since it does not branch on the value."""
    torch._assert_async(condition, message)


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    """`copy_` for each pair, in one launch."""
    torch._foreach_copy_(targets, sources)


def storage_users(storage: torch.UntypedStorage) -> int:
    """How many tensors lie on `storage`, and one for the object itself."""
    return torch._C._storage_Use_Count(storage._cdata)


def is_traced() -> bool:
    """Whether something records the calls of operators, or runs them on tensors that have no memory."""
    if torch.compiler.is_compiling() or torch._C._is_tracing():
        return True
    kinds = torch._C._TorchDispatchModeKey
    return bool(torch._C._get_dispatch_mode(kinds.FAKE) or torch._C._get_dispatch_mode(kinds.PROXY))
