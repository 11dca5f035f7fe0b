"""Scores, masking, label smoothing and the loss, as one operation."""
