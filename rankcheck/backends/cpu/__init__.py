"""The embedded backend: collectives on NumPy arrays, across processes. It is for tests, not for speed."""
