"""What is known of each kernel on each target, and for which source. See docs/amd.md."""
