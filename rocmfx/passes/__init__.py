"""Passes, one pattern a file. They know graphs and nothing of hardware.

`registry` lists the passes in order, `base` says what each provides, and `nodes` holds the
small walkers that they share.
"""
