"""How a query scores an entity: what `score_loss`, `rank` and `top_k` share."""
