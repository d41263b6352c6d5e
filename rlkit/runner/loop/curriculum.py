"""Moving a learner from one stage of its recipe's curriculum to the next."""

from collections.abc import Mapping
from contextlib import ExitStack, closing

from rlkit.batched import BatchedEnv
from rlkit.errors import InputError
from rlkit.learner import Learner
from rlkit.progress import log_message
from rlkit.runner.recipe.schema import Recipe
from rlkit.spaces import Spaces

# The minimum number of episodes in the current stage for a success rate to end it.
_MIN_EPISODES = 20


def check_stages(recipe: Recipe, initial_env: BatchedEnv) -> None:
    """Raise `InputError` before training if a stage's spaces or reward terms differ."""
    for index, stage in enumerate(recipe.curriculum or ()):
        name = f"curriculum.{index}"
        with closing(recipe.make_training_env(index + 1, 1)) as env:
            Spaces.from_env(env).check_compatible(name, Spaces.from_env(initial_env), "env")
            if env.reward_names != initial_env.reward_names:
                raise InputError(
                    f"{name} has the reward terms {env.reward_names}; expected "
                    f"{initial_env.reward_names}. A stage may change only their weights."
                )
        if stage.step is not None and stage.step >= recipe.steps:
            log_message(f"{name} starts at step {stage.step:,}, which this run does not reach.")


class Curriculum:
    def __init__(self, recipe: Recipe, learner: Learner) -> None:
        self._recipe, self._learner = recipe, learner
        self._stages = list(recipe.curriculum or ())
        if self._stages and self._stages[0].success_rate is None and self._stages[0].step is None:
            self._stages[0] = self._stages[0].model_copy(update={"step": 0})
        # The number of stages that have started.
        self.stage = 0
        self._exit_stack = ExitStack()

    def enter(self, stage: int) -> None:
        if stage != self.stage:
            # Close first: an environment restores the global RNGs when it closes.
            self.close()
            env = self._exit_stack.enter_context(closing(self._recipe.make_training_env(stage)))
            self._learner.set_training_env(env)
            self.stage = stage

    def get_scheduled_stage(self, steps: int) -> int:
        """Return the stage that `steps` has reached, ignoring success rates."""
        remaining = enumerate(self._stages[self.stage :], self.stage + 1)
        reached = (k for k, stage in remaining if stage.step is not None and steps >= stage.step)
        return max(reached, default=self.stage)

    def is_stage_due(self, steps: int) -> bool:
        return self.stage < len(self._stages) and self.get_scheduled_stage(steps) > self.stage

    def advance(self, steps: int, scalars: Mapping[str, float], episode_count: int) -> bool:
        """Enter any stage that is due. `scalars` are means over `episode_count` episodes."""
        stage, previous = self.get_scheduled_stage(steps), self.stage
        next_stage = self._stages[previous] if previous < len(self._stages) else None
        if stage == previous and next_stage and next_stage.success_rate and scalars:
            rate = scalars.get("rollout/success_rate")
            if rate is None and episode_count and next_stage.step is None:
                raise InputError(
                    f"curriculum.{previous} has only a success_rate, and this task reports no "
                    "is_success. Give the stage a step."
                )
            stage += episode_count >= _MIN_EPISODES and (rate or 0) >= next_stage.success_rate
        self.enter(stage)
        return stage != previous

    def close(self) -> None:
        self._exit_stack.close()
