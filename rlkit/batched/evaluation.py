"""Optional evaluation parts of a task: its evaluator and its scenario source."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Protocol

from rlkit.episodes import Actor, Controller, Episode


class EvaluatedEnv(Protocol):
    def judge(self, env_index: int, episode: Episode, /) -> object: ...


class Evaluator[Env: EvaluatedEnv]:
    """Aggregates a task's episode results. A task selects a subclass with `evaluator_type`."""

    # The number of environments that evaluation and recording step together.
    batch_size: ClassVar[int] = 512
    # Whether evaluation records every episode, to pass it to the task's `judge`.
    records_episodes = False

    def __init__(self, env: Env) -> None:
        self.env = env

    def start_batch(self, record: bool) -> None:
        """Prepare for a batch of episodes, which are recorded if `record` is true."""

    def attach_episode_results(self, episodes: Sequence[Episode]) -> list[Episode]:
        """Return the episodes that the first environments just finished, with `verdict` set."""
        return [
            replace(episode, verdict=self.env.judge(env_index, episode))
            for env_index, episode in enumerate(episodes)
        ]

    def summarize_results(self, results: Sequence[Any]) -> dict[str, float]:
        """Return metrics computed from the results of `judge` on all episodes."""
        return {}

    def build_controller(self, factory: Callable[[Any], Actor | Controller]) -> Actor | Controller:
        """Call `factory` with the unwrapped task."""
        return factory(self.env)


class ScenarioSource[Scenario](Protocol):
    """Supplies initial states that are read from files, in place of sampled ones."""

    def read_scenarios(
        self, sources: Sequence[str], options: Mapping[str, object]
    ) -> Sequence[Scenario]:
        """Read the built-in names or files in `sources`. `options` are specific to the task."""
        ...

    def queue_scenarios(self, scenarios: Sequence[Scenario]) -> None:
        """Start the next episodes from `scenarios`, in order."""
        ...

    def describe_result(self, episode: Episode) -> dict[str, object]:
        """Return the result table's row for a finished scenario."""
        ...
