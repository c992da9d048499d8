"""Kernels, one operation a folder. They know hardware and nothing of graphs.

`registry` lists the operations, and `base` says what each kernel provides.
"""
