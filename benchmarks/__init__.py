"""Benchmarks. `python -m benchmarks` runs them; each module has `measure() -> list[Figure]`."""
