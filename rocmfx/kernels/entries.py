"""What an op needs and its arguments cannot hold, such as a table of kernels.

Graphs name each entry by a digest of it. A stored or saved graph brings its entries along.
"""

from typing import Any

ENTRIES: dict[str, Any] = {}
