"""Benchmarks. `python -m bench` measures, and `python -m bench.report` renders the results."""
