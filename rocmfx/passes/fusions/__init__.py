"""Readers of the parts that may join a kernel. Other passes offer them through `Match.joins`."""
