"""Lake maps: S start, F frozen, H hole, G goal, and 1 to 9 for obstacles of that grade."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from gymnasium.envs.toy_text.frozen_lake import MAPS
from scipy import ndimage

from rlkit.arrays import Array
from rlkit.envs.grid import parse_grid
from rlkit.envs.lake.settings import RANDOM_MAP, LakeSettings
from rlkit.errors import InputError
from rlkit.files.text import read_text

_ALPHABET = "SFHG123456789"
_MAX_CELLS_GENERATED = 50_000_000
_MAX_ATTEMPTS = 10_000
# Gymnasium's actions, as (row, column): left, down, right, up.
DIRECTIONS = np.array([(0, -1), (1, 0), (0, 1), (-1, 0)])


def load_map(settings: LakeSettings) -> Array:
    if settings.desc:
        return _parse_map(settings.desc, "desc")
    if settings.map_name == RANDOM_MAP:
        return _generate_map(settings)
    rows = MAPS.get(settings.map_name) or read_text(Path(settings.map_name)).splitlines()
    return _parse_map(rows, settings.map_name)


def _parse_map(rows: Sequence[str], source: str) -> Array:
    cells = parse_grid(rows, _ALPHABET, source)
    for letter, name in (b"S", "start"), (b"G", "goal"):
        if not (cells == letter).any():
            raise InputError(f"{source} has no {name} cell ('{letter.decode()}').")
    if not _is_goal_reachable(cells):
        raise InputError(f"{source}: the goal is unreachable from at least one start cell.")
    return cells


def _is_goal_reachable(cells: Array) -> bool:
    components, _ = ndimage.label(cells != b"H")
    return bool(np.isin(components[cells == b"S"], components[cells == b"G"]).all())


def _generate_map(settings: LakeSettings) -> Array:
    rng = np.random.default_rng(settings.map_seed)
    shape = settings.size, settings.size
    attempt_count = min(_MAX_ATTEMPTS, _MAX_CELLS_GENERATED // settings.size**2)
    for _ in range(attempt_count):
        cells = np.where(rng.random(shape) < settings.hole_density, b"H", b"F")
        cells[0, 0], cells[-1, -1] = b"S", b"G"
        if _is_goal_reachable(cells):
            is_obstacle = (cells == b"F") & (rng.random(shape) < settings.obstacle_density)
            return np.where(is_obstacle, rng.integers(1, 10, shape).astype("S1"), cells)
    raise InputError(
        f"The goal was unreachable on all {attempt_count:,} maps of size={settings.size}. "
        f"Lower hole_density from {settings.hole_density:g}."
    )


def get_obstacle_grades(cells: Array) -> Array:
    return np.where(np.char.isdigit(cells), cells.view(np.uint8) - ord("0"), 0)
