"""DQN's learner: construction from settings, and policy loading."""

from rlkit.adapters.to_sb3 import BatchedVecEnv
from rlkit.agents.devices import choose_hardware
from rlkit.agents.dqn.algorithm import DQN
from rlkit.agents.dqn.migration import migrate_replay_arrays
from rlkit.agents.dqn.network import QNetwork
from rlkit.agents.dqn.settings import DQNSettings
from rlkit.agents.network_policy import extract_policy_weights
from rlkit.agents.off_policy.learner import OffPolicyLearner
from rlkit.agents.off_policy.replay_state import check_replay_settings
from rlkit.batched import BatchedEnv
from rlkit.checkpoint.state_dict import RestoreResult
from rlkit.files.storage import ArrayArchive
from rlkit.learner import Hardware, LearnerOptions, can_resume_exactly, read_checkpoint_spaces


class DQNLearner(OffPolicyLearner):
    def __init__(self, env: BatchedEnv, settings: DQNSettings, options: LearnerOptions) -> None:
        venv = BatchedVecEnv(env)
        model = DQN(venv, settings, options.seed, options.device)
        super().__init__(model, venv, options, report_every_update=False)

    @classmethod
    def choose_hardware(
        cls, env: BatchedEnv, settings: DQNSettings, device: str, precision: str
    ) -> Hardware:
        batches_per_step = settings.gradient_steps / settings.train_freq
        workload = settings.num_envs, settings.batch_size, batches_per_step
        return choose_hardware(env, settings, settings.net_arch, workload, device, "float32")

    @classmethod
    def load_policy(cls, checkpoint: ArrayArchive, seed: int) -> QNetwork:
        settings = DQNSettings.validate_config(checkpoint.description["agent"], "agent.")
        policy = QNetwork(read_checkpoint_spaces(checkpoint), settings, seed)
        policy.load_state_dict(extract_policy_weights(checkpoint))
        return policy

    def restore(self, checkpoint: ArrayArchive) -> RestoreResult:
        if can_resume_exactly(checkpoint):
            check_replay_settings(checkpoint.description["agent"], self._settings.model_dump())
        return super().restore(checkpoint._replace(arrays=migrate_replay_arrays(checkpoint.arrays)))

    def pop_metrics(self) -> dict[str, float]:
        return {**super().pop_metrics(), **self.model.pop_metrics()}

    def _check_restored(self) -> None:
        actions = self.model.replay_buffer.actions
        if actions.min() < 0 or actions.max() >= self.model.action_space.n:
            raise ValueError(
                f"learner.replay.actions ranges from {actions.min()} to {actions.max()}; "
                f"expected 0 <= action < {self.model.action_space.n}"
            )

    def _start_from_policy(self) -> None:
        self.model.target.load_state_dict(self.model.policy.state_dict())
