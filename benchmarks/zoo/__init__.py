"""A dry run of many architectures: how much of their work is taken?

It needs no GPU and no weights. The totals come from watching each model run, without our passes.
"""
