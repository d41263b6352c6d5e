"""FrozenLake settings. Those shared with Gymnasium's FrozenLake have the same names."""

from pathlib import Path

from gymnasium.envs.toy_text.frozen_lake import MAPS
from pydantic import Field, field_validator

from rlkit.settings import Settings

RANDOM_MAP = "random"


class LakeSettings(Settings):
    # "4x4", "8x8", "random", or a text file.
    map_name: str = Field("8x8", min_length=1)
    # The map's rows. If set, they override `map_name`.
    desc: tuple[str, ...] = ()
    is_slippery: bool = False
    # The cost per step, times 1 + n for an obstacle of grade n. See `resolve_step_cost`.
    step_cost: float | None = Field(None, ge=0)

    size: int = Field(8, ge=2, le=2048)
    hole_density: float = Field(0.15, ge=0, le=1)
    obstacle_density: float = Field(0.0, ge=0, le=1)
    map_seed: int = Field(0, ge=0)

    @field_validator("map_name")
    @classmethod
    def _resolve_path(cls, name: str) -> str:
        is_builtin = name.lower() in (*MAPS, RANDOM_MAP)
        return name.lower() if is_builtin else str(Path(name).resolve())
