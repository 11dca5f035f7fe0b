"""The same work as a skilled PyTorch user would write it. Nothing here imports fastkge."""
