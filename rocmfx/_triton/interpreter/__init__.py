"""Running the source of a Triton or Gluon kernel on CPU tensors. `program.py` is the way in."""
