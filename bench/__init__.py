"""Fovea's benchmarks. Run them from the repository's root, as in `python -m bench.suite`."""
