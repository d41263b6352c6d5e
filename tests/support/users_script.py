"""`make types` checks this from outside the repo, to show that mypy finds the package."""

from typing import assert_type

from rlkit.envs.crane.settings import GantrySettings

assert_type(GantrySettings().step_seconds, float)
