"""The settings of tabular Q-learning."""

from typing import ClassVar, Literal

from pydantic import Field

from rlkit.learner import AgentSettings

FailureRule = Literal["plain", "hole-penalty", "neighbour-punishment"]


class TabularSettings(AgentSettings):
    search_ranges: ClassVar = {
        "agent.gamma": "0.9..1.0",
        "agent.learning_rate": "0.01..1.0:log",
        "agent.epsilon": "0.0..0.5",
    }
    policy_keys = ("action_masks",)

    algorithm: Literal["q"] = "q"

    learning_rate: float = Field(0.1, gt=0, le=1)
    gamma: float = Field(0.99, ge=0, le=1)
    epsilon: float = Field(0.1, ge=0, le=1)
    initial_value: float = 0.0
    action_masks: bool = True
    # The update on failure: the standard one; a target of -1 for that move; or a target of -1 for
    # all moves into the same failure state.
    rule: FailureRule = "plain"
