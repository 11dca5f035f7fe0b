"""Training: one step that reads nothing back, and the epochs around it."""
