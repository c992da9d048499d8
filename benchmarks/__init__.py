"""Benchmarks for a machine with a GPU. Run each as `python -m benchmarks.NAME`."""
