"""The graph: capturing it, finding where a match can be replaced, and replacing it."""
