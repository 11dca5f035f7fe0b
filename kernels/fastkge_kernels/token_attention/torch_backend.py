"""`token_attention` in PyTorch."""

from fastkge_kernels.token_attention.reference import token_attention

__all__ = ["token_attention"]
