"""The settings that select a recipe's demonstrations."""

from typing import ClassVar

from pydantic import Field

from rlkit.demos import MAX_DEMO_EPISODES
from rlkit.settings import FilePath, Settings


class DemoSource(Settings):
    """The base class of each recipe section that needs demonstrations."""

    # Whether a run with this section trains even at `steps = 0`.
    trains_before_steps: ClassVar[bool] = False

    # A file from `rlkit demos record`, or a dataset of imitation's. If unset, they are
    # recorded with `controller`, which defaults to the task's scripted demonstrator.
    demos: FilePath | None = None
    controller: str | None = None
    demo_episodes: int = Field(90, ge=1, le=MAX_DEMO_EPISODES)

    @property
    def is_used(self) -> bool:
        return True
