"""The interface between the runner and an algorithm: `AgentSettings` and `Learner`."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pkgutil import resolve_name
from typing import Any, ClassVar, NamedTuple, Self

from rlkit.arrays import Array
from rlkit.batched import BatchedEnv
from rlkit.checkpoint.action_log import EpisodesInProgress
from rlkit.checkpoint.environment import get_env_state, load_env_state
from rlkit.checkpoint.migration import load_legacy_episodes
from rlkit.checkpoint.serialization import decode_state, encode_state
from rlkit.checkpoint.state_dict import (
    RestoreResult,
    StateSpec,
    capture_state,
    restore_state,
    select_group,
)
from rlkit.episodes import Episode
from rlkit.errors import InputError
from rlkit.files.storage import ArrayArchive
from rlkit.policy import Policy
from rlkit.registry import find_algorithm
from rlkit.runs.training_log import FinishedEpisodes
from rlkit.seeds import get_training_seeds
from rlkit.settings import Settings
from rlkit.spaces import Spaces

STATE_MASKS = "policy.state_masks"


class AgentSettings(Settings):
    """A recipe's `agent` section. Validating a built-in algorithm's does not import torch."""

    # The default search space of `rlkit tune`.
    search_ranges: ClassVar[Mapping[str, str]] = {}
    # The keys that determine the shapes and the meaning of the stored weights.
    policy_keys: ClassVar[tuple[str, ...]] = ()
    precisions: ClassVar[tuple[str, ...]] = ("auto", "float32")

    algorithm: str

    @classmethod
    def get_settings_class(cls, name: str) -> type[Self]:
        """Return the settings class for `name`, if one registry entry covers several algorithms."""
        return cls

    def find_substitute(self) -> tuple[dict[str, Any], str] | None:
        """Return a replacement `agent` section and the reason, for unsupported settings."""
        return None

    @property
    def supports_reset_steps(self) -> bool:
        """Whether the collector masks the autoreset steps of a next-step `VectorEnv`."""
        return False

    @property
    def env_count(self) -> int:
        """The number of training environments."""
        return int(getattr(self, "num_envs", 1))


class Hardware(NamedTuple):
    device: str
    precision: str
    # The reason for choosing `device`, which is logged.
    reason: str


class LearnerOptions(NamedTuple):
    seed: int
    device: str = "cpu"
    precision: str = "float32"
    # The recipe's additional sections, and the demonstrations that they name, by section.
    tables: Mapping[str, Any] = {}
    demonstrations: Mapping[str, Sequence[Episode]] = {}


class Learner(ABC):
    """Trains one algorithm's policy on a batch of environments."""

    steps: int
    policy: Policy
    # The resolved values of the recipe fields that were "auto", by dotted key.
    resolved_settings: Mapping[str, Any] = {}
    # Dotted recipe keys that this resume overrides. They take precedence over restored state.
    overridden_keys: Sequence[str] = ()
    # The reason that a resume may be inexact, or an empty string.
    resume_warning = ""
    # Whether every update is logged. Otherwise the interval is `compute_log_interval`.
    logs_every_update = False
    # Whether it can train on a `TensorEnv`.
    supports_tensor_envs: ClassVar[bool] = False

    def __init__(self, env: BatchedEnv, settings: AgentSettings, options: LearnerOptions) -> None:
        self._settings, self._seed = settings, options.seed
        self._attach_env(env)
        # Paths of the attributes that `restore` could not load. State accessors append to it.
        self.unrestored: list[str] = []
        # Episodes that have ended since the last `pop_episodes`.
        self.finished_episodes: list[FinishedEpisodes] = []

    @classmethod
    def choose_hardware(
        cls, env: BatchedEnv, settings: Any, device: str, precision: str
    ) -> Hardware:
        """Resolve a recipe's `device` and `precision`, either of which may be "auto"."""
        if device == "cuda":
            raise InputError(f"device = 'cuda': '{settings.algorithm}' runs on the CPU only.")
        return Hardware("cpu", "float32", "this algorithm supports only the CPU")

    @classmethod
    def limit_threads(cls, count: int) -> AbstractContextManager[None]:
        """Return a context in which the algorithm and its policies use `count` threads."""
        return nullcontext()

    @classmethod
    @abstractmethod
    def load_policy(cls, checkpoint: ArrayArchive, seed: int) -> Policy:
        """Load the policy in `checkpoint`. `seed` seeds its action sampling."""

    def start_training(self, total_steps: int) -> AbstractContextManager[None]:
        """Return the context for `collect` and `update`. Schedules end at `total_steps`."""
        return nullcontext()

    @abstractmethod
    def collect(self, next_log_step: int) -> bool:
        """Collect the experience for one update, and advance `steps`.

        A learner with no fixed rollout length stops at `next_log_step` or earlier. Returns False
        if a callback has stopped training.
        """

    @abstractmethod
    def update(self) -> None:
        """Learn from the collected experience. A checkpoint may be taken afterwards."""

    def pop_metrics(self) -> dict[str, float]:
        """Return the scalars recorded since the previous call, by TensorBoard tag."""
        return {}

    def pop_episodes(self) -> list[FinishedEpisodes]:
        episodes = self.finished_episodes.copy()
        self.finished_episodes.clear()
        return episodes

    def learn(self, total_steps: int) -> None:
        """Train to `total_steps` without a run directory, logging or checkpoints."""
        with self.start_training(total_steps):
            while self.steps < total_steps and self.collect(total_steps):
                self.update()

    def set_callbacks(self, callbacks: Sequence[Any]) -> None:
        """Register SB3 callbacks to run during training."""
        if callbacks:
            raise InputError(
                f"'{self._settings.algorithm}' is not an SB3 model, and takes no callbacks."
            )

    def set_training_env(self, env: BatchedEnv) -> None:
        """Continue on `env`, which has the same spaces. Episodes in progress are discarded."""
        self._attach_env(env)
        self._restart_episodes()

    def _attach_env(self, env: BatchedEnv) -> None:
        self._env, env.checks_finite = env, True
        env.track_state()

    def load_initial_policy(self, checkpoint: ArrayArchive) -> None:
        """Initialize the policy from another run's checkpoint."""
        stored, current = checkpoint.description["agent"], self._settings.model_dump(mode="json")
        for key in "algorithm", *self._settings.policy_keys:
            if stored.get(key) != current.get(key):
                raise InputError(
                    f"its policy has agent.{key} = {stored.get(key)!r}, and this recipe has "
                    f"{current.get(key)!r}. Use the same value."
                )
        read_checkpoint_spaces(checkpoint).check_compatible(
            "its policy", self.policy.spaces, self._env.name
        )
        self._restore_policy(checkpoint)
        self._start_from_policy()

    def warm_start(self) -> dict[str, float]:
        """Pretrain a new run before its first step, and return the metrics to log."""
        return {}

    @abstractmethod
    def _describe_policy_state(self) -> StateSpec: ...

    @abstractmethod
    def _describe_training_state(self) -> StateSpec:
        """Describe all other training state, except that of the environment."""

    @abstractmethod
    def _get_episodes(self) -> EpisodesInProgress | None:
        """Return the episodes in progress, or None if the learner has not stepped the task."""

    @abstractmethod
    def _continue_episodes(self, episodes: EpisodesInProgress, restarted: bool) -> None:
        """Continue from `episodes`. If `restarted`, their observations begin new episodes."""

    def _start_from_policy(self) -> None:  # noqa: B027 (an optional hook)
        """Initialize the training state after loading a policy without it."""

    def _check_restored(self) -> None:  # noqa: B027
        """Raise `ValueError` if a restored value is an invalid index for a compiled kernel."""

    def make_policy_checkpoint(self) -> ArrayArchive:
        settings, spaces = self._settings.model_dump(mode="json"), self.policy.spaces
        arrays = capture_state({"policy": self._describe_policy_state()})
        if spaces.masked and spaces.state_masks is not None:
            arrays[STATE_MASKS] = spaces.state_masks
        description = {"steps": self.steps, "agent": settings, **spaces.to_data()}
        return ArrayArchive({name: array.copy() for name, array in arrays.items()}, description)

    def make_checkpoint(self) -> ArrayArchive:
        arrays, description = self.make_policy_checkpoint()
        arrays |= capture_state({"learner": self._describe_training_state()})
        if episodes := self._get_episodes():
            arrays |= {f"episodes.{name}": array for name, array in episodes._asdict().items()}
            state = encode_state(get_env_state(self._env))
            arrays |= {f"episodes.env.{name}": array for name, array in state.items()}
        return ArrayArchive(arrays, description)

    def restore(self, checkpoint: ArrayArchive) -> RestoreResult:
        """Load a checkpoint. Episodes that cannot be continued are restarted."""
        self._restore_policy(checkpoint)
        self.steps = int(checkpoint.description["steps"])
        self.policy.spaces.masked = bool(checkpoint.description.get("masked"))
        if can_resume_exactly(checkpoint):
            restore_state({"learner": self._describe_training_state()}, checkpoint.arrays)
            self._check_restored()
            result = self._restore_episodes(select_group(checkpoint.arrays, "episodes"))
        else:
            self._start_from_policy()
            result = RestoreResult(episodes_restored=False)
        if not result.episodes_restored:
            self._restart_episodes()
        return result._replace(unrestored=(*result.unrestored, *self.unrestored))

    def _restore_episodes(self, stored: dict[str, Array]) -> RestoreResult:
        if "observations" not in stored:
            return RestoreResult()
        if state := select_group(stored, "env"):
            result = load_env_state(self._env, decode_state(state))
        else:
            result = load_legacy_episodes(self._env, stored, self._get_seeds("training episodes"))
        if result.episodes_restored:
            episodes = (stored[name].copy() for name in EpisodesInProgress._fields)
            self._continue_episodes(EpisodesInProgress(*episodes), restarted=False)
        return result

    def _restore_policy(self, checkpoint: ArrayArchive) -> None:
        policy = {"policy": self._describe_policy_state()}
        for name in sorted(checkpoint.arrays.keys() - capture_state(policy).keys()):
            if name.startswith("policy.") and name != STATE_MASKS:
                raise ValueError(f"the policy would lose '{name}', which this network lacks")
        restore_state(policy, checkpoint.arrays)

    def _restart_episodes(self) -> None:
        episodes = self._reset_env(f"training episodes after {self.steps}")
        self._continue_episodes(episodes, restarted=True)

    def _reset_env(self, purpose: str) -> EpisodesInProgress:
        env = self._env
        return EpisodesInProgress.from_observations(
            env, env.reset(env.all_ids, self._get_seeds(purpose))
        )

    def _get_seeds(self, purpose: str) -> range:
        return get_training_seeds(
            self._seed, purpose, self._env.num_envs, self._env.needs_32bit_seeds
        )


def can_resume_exactly(checkpoint: ArrayArchive) -> bool:
    return any(name.startswith("learner.") for name in checkpoint.arrays)


def read_checkpoint_spaces(checkpoint: ArrayArchive) -> Spaces:
    spaces = Spaces.from_data(checkpoint.description)
    spaces.state_masks = checkpoint.arrays.get(STATE_MASKS)
    return spaces


def compute_log_interval(steps: int, at_most: int | None = None) -> int:
    """Return the steps between log entries, for algorithms that do not log every update."""
    return min(max(steps // 100, 100), 50_000, at_most or steps)


def get_learner_class(algorithm: str) -> type[Learner]:
    learner_class: type[Learner] = resolve_name(find_algorithm(algorithm).learner)
    return learner_class
