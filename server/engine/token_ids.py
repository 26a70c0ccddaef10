"""Token sequences as compact arrays."""

from array import array
from typing import TypeAlias

import numpy as np

TokenIds: TypeAlias = "array[int]"


def count_common_prefix(first: "array[int]", second: "array[int]") -> int:
    """Return the length of the longest common prefix of two arrays with the same typecode."""
    length = min(len(first), len(second))
    if not length:
        return 0
    dtype = first.typecode
    differs = np.frombuffer(first, dtype, length) != np.frombuffer(second, dtype, length)
    index = int(differs.argmax())
    return index if differs[index] else length
