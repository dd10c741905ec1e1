"""Benchmarks. Run each from the `tests` folder: `python -m bench.NAME`."""
