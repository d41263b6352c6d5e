"""Helpers that create crane environments and record their motion."""

import numpy as np

from rlkit.registry import make_batched


def make_cranes(name="crane", num_envs=1, options=None, **settings):
    """Return a batch that was reset with seeds 0 to `num_envs - 1`."""
    env = make_batched(name, num_envs, **settings)
    env.reset(env.all_ids, range(num_envs), options)
    return env


def record_motion(env, commands):
    """Return the true state at the start and after each command, with shape (steps, envs)."""
    rows = [env.dynamics.motion.copy()]
    for command in commands:
        env.step(np.broadcast_to(command, (env.num_envs, 2)), env.all_ids)
        rows.append(env.dynamics.motion.copy())
    return np.array(rows)


def get_hook_offsets(rows):
    return (rows["hook"] - rows["trolley"])[..., :2]
