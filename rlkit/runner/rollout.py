"""Run complete, seeded episodes with a policy or a controller."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from rlkit.adapters.from_gymnasium.monitoring import find_lost_lives, has_episodic_lives
from rlkit.arrays import Ids
from rlkit.batched import BatchedEnv, Step
from rlkit.batched.action_selection import make_action_selector
from rlkit.episodes import Actor, Controller, EpisodeRecorder, Outcome
from rlkit.spaces import check_finite


def run_episodes(
    env: BatchedEnv,
    actor: Actor | Controller,
    seeds: Sequence[int],
    deterministic: bool = True,
    record: bool = False,
    measure: bool = False,
) -> Iterator[Outcome]:
    """Yield one outcome per seed, in order. Every episode runs to its end, to avoid length bias.

    `record` sets `Outcome.episode`, and `measure` sets `Outcome.measures`.
    """
    for start in range(0, len(seeds), env.num_envs):
        batch_seeds = seeds[start : start + env.num_envs]
        yield from _run_batch(env, actor, batch_seeds, deterministic, record, measure)


def _run_batch(
    env: BatchedEnv,
    actor: Actor | Controller,
    seeds: Sequence[int],
    deterministic: bool,
    record: bool,
    measure: bool,
) -> list[Outcome]:
    episode_count = len(seeds)
    ids = active = env.all_ids[:episode_count]
    returns = np.zeros(episode_count)
    terminated, success = np.zeros((2, episode_count), bool)
    env.evaluator.start_batch(record)
    observations = env.reset(ids, seeds)
    select_actions, recorder = make_action_selector(env, actor, deterministic), EpisodeRecorder()
    final_observations = np.empty_like(observations)
    has_lives, episode_starts = has_episodic_lives(env), None
    if record:
        recorder.add_rows(ids, observations=observations, **env.info(ids))
    while len(active):
        actions = select_actions(active, observations, episode_starts)
        step = env.step(actions, active)
        observations, rewards = step.observations, step.rewards
        check_finite(observations, rewards, env.name)
        returns[active] += rewards
        if record:
            info = env.info(active)
            recorder.add_rows(
                active, observations=observations, actions=actions, rewards=rewards, **info
            )
        dones = step.terminated | step.truncated
        if dones.any():
            terminated[active], success[active] = step.terminated, step.success
            final_observations[active[dones]] = observations[dones]
            active, observations = active[~dones], observations[~dones]
        if has_lives:
            # As in training, a recurrent policy resets its hidden state at each lost life.
            episode_starts = find_lost_lives(env, active)

    successes = success.tolist() if env.defines_success else [None] * episode_count
    flags = list(zip(terminated.tolist(), successes, strict=True))
    episodes = (
        env.evaluator.attach_episode_results(recorder.build_episodes(flags))
        if record
        else [None] * episode_count
    )
    returns[:] = env.get_episode_returns(ids, returns)
    outcomes = [
        Outcome(int(env.elapsed_steps[row]), float(returns[row]), *flags[row], episodes[row])
        for row in range(episode_count)
    ]
    if not measure:
        return outcomes

    def step_after_end(env_ids: Ids) -> Step:
        step = env.step(select_actions(env_ids, final_observations[env_ids]), env_ids)
        final_observations[env_ids] = step.observations
        return step

    columns = env.measure(ids, success & env.defines_success, step_after_end).items()
    return [
        replace(outcome, measures={name: float(values[row]) for name, values in columns})
        for row, outcome in enumerate(outcomes)
    ]
