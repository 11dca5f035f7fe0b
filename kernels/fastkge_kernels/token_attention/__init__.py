"""Token layer norms and a stack of transformer layers over a few tokens a sample."""
