"""Choosing a kernel for each site: by its rules, or by checking and timing it."""
