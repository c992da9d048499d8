"""Telling users what was decided: reports, dumps and the dump's page."""
