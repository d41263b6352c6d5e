"""The `collect` and `update` steps of a model that uses `OffPolicyCollector`."""

from rlkit.agents.sb3_learner import SB3Learner


class OffPolicyLearner(SB3Learner):
    def collect(self, next_log_step: int) -> bool:
        self._rollout = self.model.collect_rollouts(self.model.env, self._callback)
        self.steps = self.model.num_timesteps
        return bool(self._rollout.continue_training)

    def update(self) -> None:
        model, count = self.model, self.model.gradient_steps
        # As in SB3, -1 means one gradient step per collected transition.
        count = self._rollout.episode_timesteps if count < 0 else count
        if self.steps > model.learning_starts and count:
            model.train(count, model.batch_size)
