"""The base of every environment: a batch of instances of one task, held as arrays."""

from rlkit.batched.env import BatchedEnv, Step
from rlkit.batched.evaluation import Evaluator
from rlkit.batched.rendering import Renderer, Video

__all__ = ["BatchedEnv", "Evaluator", "Renderer", "Step", "Video"]
