"""A stand-in for AMD's aiter, in plain PyTorch, that keeps its conventions and its refusals.

Where the real library would crash or silently return garbage, this one raises.
"""

calls = []  # the name of each function called, in order
