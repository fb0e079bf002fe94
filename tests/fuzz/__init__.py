"""Fuzzers. Each runs briefly under pytest, and for longer as `python -m tests.fuzz`."""
