"""The lake study as a Python loop over Gymnasium's FrozenLake: the reference implementation."""

import random

import gymnasium as gym


def compute_success_rate(rule: str, seed: int, step_limit: int = 200) -> float:
    env = gym.make("FrozenLake8x8-v1", is_slippery=False, max_episode_steps=step_limit)
    rng = random.Random(seed)
    q = [[0.0] * 4 for _ in range(64)]
    success_count = 0
    for _ in range(100):
        state, _ = env.reset()
        terminated = truncated = False
        while not (terminated or truncated):
            best = max(q[state])
            action = rng.choice([a for a in range(4) if q[state][a] == best])
            next_state, reward, terminated, truncated, _ = env.step(action)
            q[state][action] = float(reward) + (0 if terminated else max(q[next_state]))
            if terminated and not reward and rule != "plain":
                q[state][action] = -1
            if terminated and not reward and rule == "neighbour-punishment":
                row, column = divmod(next_state, 8)
                for move, (down, right) in enumerate([(0, -1), (1, 0), (0, 1), (-1, 0)]):
                    if 0 <= row - down < 8 and 0 <= column - right < 8:
                        q[(row - down) * 8 + column - right][move] = -1
            state = next_state
        success_count += reward == 1
    return success_count / 100
