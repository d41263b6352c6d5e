"""Migration of DQN's replay buffer from formats 2 and 3 to SB3's layout."""

import numpy as np

from rlkit.arrays import Array

_PREFIX = "learner.replay."


def migrate_replay_arrays(arrays: dict[str, Array]) -> dict[str, Array]:
    """Reshape one row per transition to `(positions, num_envs, ...)`, without copying."""
    if f"{_PREFIX}added" not in arrays:
        return arrays
    old = {key.removeprefix(_PREFIX): arrays[key] for key in arrays if key.startswith(_PREFIX)}
    (num_envs, capacity), added = old["layout"].tolist(), int(old["added"])

    def split_rows(rows: Array) -> Array:
        return rows.reshape(len(rows) // num_envs, num_envs, *(rows.shape[1:] or (1,)))

    # Only these rows had their next observation stored. For the others it is the next row's.
    is_last = old["dones"].copy()
    is_last[(added - num_envs) % capacity :][:num_envs] = True
    last_observations = old["last_observations"]
    if not added:
        last_observations = last_observations[:0]
    new = {
        "place": np.array([capacity // num_envs, added % capacity // num_envs, added >= capacity]),
        "observations": split_rows(old["observations"]),
        "actions": split_rows(old["actions"]),
        "rewards": old["rewards"].reshape(-1, num_envs),
        "dones": old["dones"].reshape(-1, num_envs),
        "timeouts": (old["dones"] & ~old["terminated"]).reshape(-1, num_envs),
        "last_indices": np.flatnonzero(is_last),
        "last_observations": last_observations.reshape(-1, *(last_observations.shape[1:] or (1,))),
    }
    if "barred" in old and old["barred"].size:
        new["flags.invalid_actions"] = split_rows(old["barred"])
    others = {key: array for key, array in arrays.items() if not key.startswith(_PREFIX)}
    return others | {_PREFIX + name: array for name, array in new.items()}
