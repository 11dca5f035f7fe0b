"""The arithmetic of scores on a CPU, which `score_loss`, `rank` and `top_k` share."""
