"""Accuracy runs: the papers' figures beside ours."""
