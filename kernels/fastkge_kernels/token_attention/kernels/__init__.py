"""Triton bodies and their launchers."""
