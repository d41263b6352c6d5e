"""The only module that imports imitation, an optional dependency."""

from contextlib import AbstractContextManager, nullcontext

from stable_baselines3.common.logger import Logger

from rlkit.errors import IMITATION_INSTALL, InputError

try:
    from imitation.algorithms.adversarial.gail import GAIL
    from imitation.algorithms.bc import BC
    from imitation.data.types import Trajectory, TrajectoryWithRew
    from imitation.rewards.reward_nets import BasicRewardNet
    from imitation.util.logger import HierarchicalLogger
except ModuleNotFoundError as error:
    raise InputError(
        f"GAIL and behavior cloning require the imitation package ({error}). "
        f"Install it with: {IMITATION_INSTALL}"
    ) from error

__all__ = ["BC", "GAIL", "BasicRewardNet", "SilentLogger", "Trajectory", "TrajectoryWithRew"]


class SilentLogger(HierarchicalLogger):
    """A logger that, unlike imitation's default, creates no log directories."""

    def __init__(self) -> None:
        super().__init__(Logger(None, []))

    def accumulate_means(self, name: str) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()
