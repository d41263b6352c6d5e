"""Array types."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Floats = NDArray[np.floating[Any]]
Bools = NDArray[np.bool_]
Ids = NDArray[np.intp]


def to_row_index(ids: Ids) -> Ids | slice:
    """Return a slice if `ids` has one element, which NumPy indexes several times faster."""
    return slice(index := ids.item(), index + 1) if len(ids) == 1 else ids
