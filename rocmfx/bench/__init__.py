"""Benchmarks: `comparison.py` times one model beside Inductor, and `suite/` holds our own rows."""

from rocmfx.bench.comparison import FORMAT_VERSION, Comparison, Result, compare, machine

__all__ = ["FORMAT_VERSION", "Comparison", "Result", "compare", "machine"]
