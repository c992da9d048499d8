"""Measurements and tools for development. Run each as `python -m benchmarks.NAME`."""
