"""An SB3 logger that buffers recorded values until the run's next log step."""

import numpy as np
from stable_baselines3.common.logger import Logger
from torch import Tensor


class MetricsLogger(Logger):
    def __init__(self) -> None:
        super().__init__(None, [])

    def dump(self, step: int = 0) -> None:
        """Do nothing. Callbacks call this, and SB3's version would clear the recorded values."""

    def get_scalars(self) -> dict[str, float]:
        arrays = ((name, _convert_to_array(value)) for name, value in self.name_to_value.items())
        return {k: float(v.item()) for k, v in arrays if v.size == 1 and v.dtype.kind in "biuf"}

    def pop_scalars(self) -> dict[str, float]:
        scalars = self.get_scalars()
        super().dump()
        return scalars


def _convert_to_array(value: object) -> np.ndarray:
    """Return an empty array for a value that is not numeric."""
    if isinstance(value, Tensor):
        return value.numpy(force=True)
    return np.asarray(value if isinstance(value, int | float | np.generic | np.ndarray) else ())
