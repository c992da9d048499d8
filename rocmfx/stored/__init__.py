"""Rewritten graphs as data, so that another process need not retrace. See docs/warm_start.md."""
