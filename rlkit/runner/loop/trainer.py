"""The training loop of a new or resumed run, and its final evaluation."""

import shlex
import time
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path

from rlkit.batched import BatchedEnv
from rlkit.checkpoint.state_dict import Accessor
from rlkit.errors import NumericalError
from rlkit.files.atomic import write_bytes
from rlkit.files.storage import ArrayArchive, write_json
from rlkit.interrupts import Paused, ProgressCallback, defer_stop_signals
from rlkit.learner import can_resume_exactly, compute_log_interval
from rlkit.policy import Policy
from rlkit.progress import log_message, show_progress
from rlkit.rng import fork_global_rng
from rlkit.runner.loop.checkpoints import CheckpointManager
from rlkit.runner.loop.setup import TrainingSetup
from rlkit.runner.metrics import (
    Evaluation,
    evaluate_actor,
    get_evaluation_seeds,
    record_first_episode,
)
from rlkit.runs.directory import RunDirectory
from rlkit.runs.tensorboard_events import read_scalar_series
from rlkit.runs.training_log import TrainingLog
from rlkit.seeds import get_training_seeds
from rlkit.settings import flattened


@dataclass(frozen=True)
class TrainingResult:
    """Usable as the run's path. `seconds` excludes imports and the final evaluation."""

    run: Path
    steps: int
    seconds: float
    evaluation: Evaluation

    def __fspath__(self) -> str:
        return str(self.run)


class Trainer:
    def __init__(
        self, setup: TrainingSetup, run: RunDirectory, log: TrainingLog, verbose: bool
    ) -> None:
        self._recipe, self._learner = setup.recipe, setup.learner
        self._curriculum, self._run, self._log, self._verbose = setup.curriculum, run, log, verbose
        # The stage is restored before the learner, since it selects the environment.
        stage = {"stage": Accessor(lambda: self._curriculum.stage, lambda _: None)}
        interval = setup.recipe.checkpoint_every
        self.checkpoints = CheckpointManager(run, setup.learner, log, interval, stage)

    def initialize(self, checkpoint: ArrayArchive | None) -> None:
        self._curriculum.enter(self._curriculum.get_scheduled_stage(self._learner.steps))
        if checkpoint is None:
            self._log.events.write_hyperparameters(flattened(self._recipe.to_dict()))
            if metrics := self._learner.warm_start():
                self._log.events.write_scalars(0, metrics)
                self.checkpoints.save_if_due(force=True)
        elif can_resume_exactly(checkpoint):
            self.checkpoints.restore(checkpoint)
            # The caller still references it, and it may hold a second replay buffer.
            checkpoint.arrays.clear()

    def train(self, progress_callback: ProgressCallback | None) -> None:
        """Train to the recipe's total steps, or until a callback or a signal stops training."""
        recipe, learner, checkpoints = self._recipe, self._learner, self.checkpoints
        first_step, total_steps, eval_interval = learner.steps, recipe.steps, recipe.eval_every
        log_interval = compute_log_interval(total_steps, recipe.checkpoint_every)
        log_interval = 1 if learner.logs_every_update else log_interval
        with (
            show_progress("Training", total_steps, "steps", self._verbose, first_step) as advance,
            defer_stop_signals() as stop,
            ExitStack() as training,
        ):
            training.enter_context(learner.start_training(total_steps))
            is_finished = False
            while not is_finished:
                previous_steps = learner.steps
                next_log_step = (previous_steps // log_interval + 1) * log_interval
                next_log_step = min(next_log_step, total_steps)
                if should_continue := learner.collect(next_log_step):
                    learner.update()
                steps = learner.steps
                if is_finished := steps >= total_steps or not should_continue:
                    training.close()

                should_log = is_finished or steps >= next_log_step
                should_evaluate = eval_interval is not None and (
                    is_finished or steps // eval_interval > previous_steps // eval_interval
                )
                is_stage_due = self._curriculum.is_stage_due(steps)
                should_stop = stop.is_set()
                if not (
                    checkpoints.is_due()
                    or should_log
                    or should_evaluate
                    or is_stage_due
                    or should_stop
                ):
                    continue

                self._log.write_episodes(learner.pop_episodes())
                scalars = self._log_metrics() if should_log else {}
                if should_evaluate:
                    self._evaluate_candidate(should_log=not is_finished)
                self._advance_curriculum(scalars)
                if is_finished and steps < total_steps:
                    log_message(f"A callback ended the run at step {steps:,}.", self._verbose)
                    self._run.write_record(self._run.read_record() | {"ended_early": steps})
                should_pause = should_log and progress_callback and progress_callback(steps)
                checkpoints.save_if_due(force=is_finished or should_stop or bool(should_pause))

                if should_stop:
                    break
                if should_pause and not is_finished:
                    raise Paused
                if should_log:
                    advance(steps, steps - first_step, scalars.get("rollout/success_rate"))
            if stop.is_set():
                raise KeyboardInterrupt

    def _log_metrics(self) -> dict[str, float]:
        steps, metrics = self._learner.steps, self._learner.pop_metrics()
        if self._recipe.curriculum:
            metrics["curriculum/stage"] = self._curriculum.stage
        scalars = self._log.write_scalars(steps, metrics)
        if not self._recipe.eval_every and self._log.count_representative_episodes(steps):
            self.checkpoints.record_training_return(scalars["rollout/ep_rew_mean"])
        return scalars

    def _advance_curriculum(self, scalars: dict[str, float]) -> None:
        steps = self._learner.steps
        if self._curriculum.advance(steps, scalars, self._log.count_representative_episodes(steps)):
            log_message(f"Stage {self._curriculum.stage} starts at step {steps:,}.", self._verbose)
            self._log.start_stage(steps)
            self.checkpoints.reset_best_return()

    def _evaluate_candidate(self, should_log: bool) -> None:
        """Evaluate a clone of the policy in a separate environment, without affecting training."""
        recipe, learner = self._recipe, self._learner
        with fork_global_rng(0), closing(recipe.make_env(recipe.eval_episodes)) as env:
            policy = learner.load_policy(learner.make_policy_checkpoint(), 0)
            # Selecting the best policy on the final evaluation's seeds would bias that result.
            seeds = get_training_seeds(
                recipe.seed, "choosing the best", recipe.eval_episodes, env.needs_32bit_seeds
            )
            evaluation = evaluate_actor(env, policy, seeds, for_training=True)
        if should_log:
            self._log.events.write_scalars(learner.steps, evaluation.to_scalars())
        self.checkpoints.record_evaluation_return(evaluation.mean_return)

    def evaluate_saved_policy(self) -> Evaluation:
        """Evaluate the policy of the last checkpoint, and mark the run as finished."""
        run, steps, events = self._run, self._learner.steps, self._log.events
        policy = self._learner.load_policy(run.load_policy(), 0)
        seeds = get_evaluation_seeds(self._recipe.eval_episodes, seed=0)
        with closing(self._recipe.make_env(len(seeds))) as env:
            evaluation = evaluate_actor(env, policy, seeds, progress=self._verbose)
            png = render_episode_png(env, policy, seeds)
        # A run that was interrupted here may have logged these already.
        logged = {tag for tag, series in read_scalar_series(run.path).items() if steps in series}
        if "eval/ep_rew_mean" not in logged:
            events.write_scalars(steps, evaluation.to_scalars())
        if "eval/episode" not in logged:
            events.write_image(steps, "eval/episode", png)
        write_bytes(run.path / "episode.png", png)
        write_json(run.evaluation_path, {"steps": steps, **evaluation.metrics()})
        return evaluation


def render_episode_png(env: BatchedEnv, policy: Policy, seeds: range) -> bytes:
    from rlkit.rendering.figures import to_png

    return to_png(env.renderer.plot_episode(record_first_episode(env, policy, seeds)))


def train_to_end(
    setup: TrainingSetup,
    run: RunDirectory,
    checkpoint: ArrayArchive | None,
    progress: bool,
    progress_callback: ProgressCallback | None,
) -> TrainingResult:
    """Train and evaluate a run. The learner has already been restored from any `checkpoint`."""
    learner, recipe = setup.learner, setup.recipe
    log_message(f"Run directory: {run.path}", progress)
    log_message(f"Device: {recipe.device} ({setup.device_reason})", progress)
    trainer = None
    try:
        resumed_step = learner.steps if checkpoint else None
        with closing(TrainingLog(run.path, setup.env.reward_names, resumed_step)) as log:
            trainer, start_time = Trainer(setup, run, log, progress), time.perf_counter()
            trainer.initialize(checkpoint)
            try:
                if learner.steps < recipe.steps and not run.has_ended_early_at(learner.steps):
                    trainer.train(progress_callback)
            except Exception as error:
                # Before a numerical error, the weights may have been diverging for some time.
                if not isinstance(error, NumericalError | Paused):
                    with suppress(OSError):
                        trainer.checkpoints.save_snapshot()
                raise
            seconds = time.perf_counter() - start_time
            if recipe.get_training_env_config().is_tensor_env():
                # Some simulators allow one instance per process, and each takes device memory.
                setup.curriculum.close()
                setup.env.close()
            return TrainingResult(run.path, learner.steps, seconds, trainer.evaluate_saved_policy())
    except Paused:
        raise
    except (KeyboardInterrupt, Exception) as error:
        steps = trainer.checkpoints.saved_steps if trainer else learner.steps
        origin = f"{run.last_path}, at step {steps:,}" if steps else "step 0"
        advice = f"`rlkit resume {shlex.quote(str(run.path))}` continues from {origin}."
        if type(error) is OSError:
            raise OSError(error.errno, f"{error.strerror or error}. {advice}") from error
        if type(error) in (KeyboardInterrupt, NumericalError):
            raise type(error)(f"{error} {advice}".strip()) from error
        error.add_note(advice)
        raise
