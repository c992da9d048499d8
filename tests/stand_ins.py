"""Helpers for tests that use the stand-in for aiter."""

import os
import sys
from pathlib import Path

from rocmfx.kernels import aiter_library
from rocmfx.kernels.linear import aiter_hipblaslt
from rocmfx.selection import aiter_probe

FOLDER = Path(__file__).parent / "stand_in"


def forget_aiter():
    """As if this process had never looked for aiter."""
    for name in [name for name in sys.modules if name.partition(".")[0] == "aiter"]:
        del sys.modules[name]
    aiter_library.forget()
    aiter_probe._passed.clear()
    aiter_hipblaslt.extension = type(aiter_hipblaslt.extension)()


class Log:
    """The stand-in's imports and builds, in every process."""

    def __init__(self, path):
        self.path = path
        path.touch()

    def events(self):
        """Each with its process id, in the order in which they happened."""
        lines = (line.split(maxsplit=1) for line in self.path.read_text().splitlines())
        return [(int(pid), event) for pid, event in lines]

    def here(self):
        return [event for pid, event in self.events() if pid == os.getpid()]

    def unprobed(self):
        """What this process did before any other had."""
        first = {}
        for pid, event in self.events():
            first.setdefault(event, pid)
        return [event for event, pid in first.items() if pid == os.getpid()]
