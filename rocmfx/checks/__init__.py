"""Tools that judge a kernel by itself: its results, its time and its machine code."""
