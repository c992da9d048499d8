"""Keeping torch's settings as the user made them."""

import contextlib
from collections.abc import Iterator

from torch._dynamo import config


@contextlib.contextmanager
def keeping_ignored_loggers() -> Iterator[None]:
    """Afterwards, put back the set of logging functions that Dynamo skips.

    Newer releases call it `ignore_logging_functions`, and keep the old name as an alias.
    """
    before = config.ignore_logger_methods
    try:
        yield
    finally:
        config.ignore_logger_methods = before
