"""docs/benchmarks.md and its plot, from a saved run of the suite."""
