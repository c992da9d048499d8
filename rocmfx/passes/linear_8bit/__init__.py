"""Linear on FP8 or INT8 weights."""
