"""The rows of `rocmfx bench`. Each module also runs as `python -m rocmfx.bench.suite.NAME`."""
