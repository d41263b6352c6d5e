"""The schema of a recipe, and the construction of its environments."""

from collections.abc import Mapping
from functools import cache
from pkgutil import resolve_name
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field

from rlkit.batched import BatchedEnv
from rlkit.batched.env import make_system_exit_error
from rlkit.demos.source import DemoSource
from rlkit.errors import InputError
from rlkit.importing import Calls
from rlkit.learner import AgentSettings
from rlkit.registry import (
    find_algorithm,
    find_spec,
    get_task_class,
    make_batched,
)
from rlkit.runner.metrics import MAX_EPISODES
from rlkit.seeds import MAX_SEED
from rlkit.settings import FilePath, Settings, apply_overrides, describe_unknown_key
from rlkit.wrappers.extra_terms import ExtraTermsSettings

DEFAULT_ALGORITHM = "ppo"
MAX_STAGES = 1000
_RESERVED_ENV_KEYS = {
    "env_id",
    "num_envs",
    "threads",
    "exact",
    "vectorized",
    "supports_reset_steps",
}


class EnvConfig(ExtraTermsSettings):
    """The `env` section. Extra keys are passed to the environment, as by `gym.make`."""

    model_config = pydantic.ConfigDict(extra="allow")

    id: str
    max_episode_steps: int | None = Field(None, ge=1, le=10**12)
    wrappers: Calls | None = None

    def resolve_defaults(self, prefix: str = "env.") -> "EnvConfig":
        spec = find_spec(self.id)
        module = self.id[: self.id.rfind(":") + 1]
        settings = self.model_extra or {}
        if task := get_task_class(spec):
            validated = task.settings_type.validate_config(settings, prefix, _list_default_keys())
            settings = validated.model_dump(mode="json", exclude_none=True)
        fields = {name: getattr(self, name) or None for name in EnvConfig.model_fields}
        limit = self.max_episode_steps or spec.max_episode_steps
        return EnvConfig(
            **{**fields, "id": module + spec.id, "max_episode_steps": limit}, **settings
        )

    def override(self, overrides: Mapping[str, object], prefix: str) -> "EnvConfig":
        config = apply_overrides(self.model_dump(mode="json", exclude_none=True), overrides)
        return EnvConfig.validate_config(config, prefix).resolve_defaults(prefix)

    def make(
        self,
        num_envs: int,
        threads: int = 1,
        vectorized: bool = False,
        supports_reset_steps: bool = False,
    ) -> BatchedEnv:
        settings = self.model_extra or {}
        for name in settings.keys() & _RESERVED_ENV_KEYS:
            raise InputError(describe_unknown_key(f"env.{name}", _list_default_keys()))
        try:
            return make_batched(
                self.id,
                num_envs,
                max_episode_steps=self.max_episode_steps,
                threads=threads,
                exact=True,
                vectorized=vectorized,
                supports_reset_steps=supports_reset_steps,
                wrappers=[each.bind("env.wrappers") for each in self.wrappers or ()],
                **self.model_dump(include=set(ExtraTermsSettings.model_fields), exclude_none=True),
                **settings,
            )
        except SystemExit as error:
            raise make_system_exit_error(self.id) from error

    def is_tensor_env(self) -> bool:
        """This may construct a small instance of a third-party vector environment."""
        from rlkit.adapters.tensor_factory import is_tensor_spec

        try:
            return is_tensor_spec(find_spec(self.id), self.model_extra or {})
        except SystemExit as error:
            raise make_system_exit_error(self.id) from error

    def make_for_evaluation(self, episodes: int, threads: int = 1) -> BatchedEnv:
        """Construct a batch whose size suits the evaluation of `episodes` episodes."""
        from rlkit.adapters.from_gymnasium.sync import GymnasiumBatchedEnv

        default_class = BatchedEnv if self.is_tensor_env() else GymnasiumBatchedEnv
        env_class = get_task_class(find_spec(self.id)) or default_class
        return self.make(min(episodes, env_class.evaluator_type.batch_size), threads)


class Stage(Settings):
    """A curriculum stage. It starts at `step`, or once the previous one reaches `success_rate`."""

    # Overrides of the training environment. The next stage does not inherit them.
    env: dict[str, object] = {}  # noqa: RUF012 (pydantic copies it)
    step: int | None = Field(None, ge=0)
    success_rate: float | None = Field(None, gt=0, le=1)


class Recipe(Settings):
    """Each algorithm has a subclass, which defines its `agent` settings and extra sections."""

    description: str = ""
    steps: int = Field(1_000_000, ge=0, le=10**12)
    seed: int = Field(0, ge=0, le=MAX_SEED)
    # 0 means one per core, and is resolved to the core count.
    threads: int = Field(1, ge=0, le=256)
    device: Literal["auto", "cpu", "cuda"] = "auto"
    precision: Literal["auto", "float32", "bfloat16"] = "float32"
    # In steps. A run is also saved about once a minute.
    checkpoint_every: int | None = Field(None, ge=1)
    # Whether training uses the task's Gymnasium `VectorEnv`, if it has one.
    vectorized: bool = True
    eval_episodes: int = Field(100, ge=1, le=MAX_EPISODES)
    eval_every: int | None = Field(None, ge=1)
    # A checkpoint file. `load_recipe` resolves a run directory to its last checkpoint.
    init_from: FilePath | None = None
    callbacks: Calls | None = None

    env: EnvConfig
    # Overrides of `env` for training only.
    training_env: dict[str, Any] | None = None
    curriculum: Annotated[tuple[Stage, ...], Field(max_length=MAX_STAGES)] | None = None
    agent: AgentSettings

    @pydantic.model_validator(mode="after")
    def _check_algorithm(self) -> Self:
        if not (self.steps or any(t.trains_before_steps for t in self.get_demo_sources().values())):
            raise ValueError("steps = 0: should be at least 1, unless there is a cloning section")
        if self.precision not in self.agent.precisions:
            raise ValueError(
                f"precision = '{self.precision}' is not supported by '{self.agent.algorithm}'"
            )
        return self

    @pydantic.model_validator(mode="after")
    def _check_stages(self) -> Self:
        for index, stage in enumerate(self.curriculum or ()):
            if index and stage.step is None and stage.success_rate is None:
                raise ValueError(
                    f"curriculum.{index} needs a step or success_rate as its start condition"
                )
        steps = [stage.step for stage in self.curriculum or () if stage.step is not None]
        if steps != sorted(set(steps)):
            raise ValueError(f"curriculum steps = {steps}: should increase strictly")
        return self

    def get_extra_sections(self) -> dict[str, Settings]:
        names = find_algorithm(self.agent.algorithm).tables
        return {name: section for name in names if (section := getattr(self, name))}

    def get_demo_sources(self) -> dict[str, DemoSource]:
        """Return the sections that use demonstrations, by name."""
        sections = self.get_extra_sections().items()
        return {name: s for name, s in sections if isinstance(s, DemoSource) and s.is_used}

    def get_training_env_config(self, stage: int = 0) -> EnvConfig:
        """Return the config of `stage`, counted from 1. Stage 0 precedes the curriculum."""
        config = self.env.override(self.training_env or {}, "training_env.")
        if not (stage and self.curriculum):
            return config
        return config.override(self.curriculum[stage - 1].env, f"curriculum.{stage - 1}.env.")

    def make_training_env(self, stage: int = 0, num_envs: int | None = None) -> BatchedEnv:
        config = self.get_training_env_config(stage)
        return config.make(
            num_envs or self.agent.env_count,
            self.threads,
            self.vectorized or config.is_tensor_env(),
            self.agent.supports_reset_steps,
        )

    def make_env(self, episodes: int) -> BatchedEnv:
        """Construct the evaluation environment for `episodes` episodes."""
        return self.env.make_for_evaluation(episodes, self.threads)

    def to_dict(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_none=True)


@cache
def make_recipe_class(
    agent: type[AgentSettings], tables: tuple[tuple[str, str], ...]
) -> type[Recipe]:
    fields: dict[str, Any] = {name: (resolve_name(cls) | None, None) for name, cls in tables}
    return pydantic.create_model("Recipe", __base__=Recipe, agent=(agent, ...), **fields)


def _list_default_keys() -> list[str]:
    """Return the default recipe's keys, as suggestions for a key misplaced in `env`."""
    settings, _, tables = find_algorithm(DEFAULT_ALGORITHM)
    return list(make_recipe_class(resolve_name(settings), tuple(tables.items())).iter_dotted_keys())
