"""The base class of both ship environments."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, cast

import numpy as np
from gymnasium import spaces

from rlkit.arrays import Array, Bools, Floats, Ids
from rlkit.batched import BatchedEnv, Evaluator, Step
from rlkit.envs.ship import scoring, simulation
from rlkit.envs.ship.files.scenarios import ShipScenarioSource
from rlkit.envs.ship.files.tracks import UNITS, build_tracks
from rlkit.envs.ship.graphics.renderer import ShipRenderer
from rlkit.envs.ship.records import build_rules
from rlkit.envs.ship.scenario import Scenario
from rlkit.envs.ship.scenario_sampler import ScenarioSampler
from rlkit.envs.ship.settings import OBSERVATION_LIMIT, SeaSettings
from rlkit.envs.ship.simulation import NEAR_LAND, SUCCESS, TERMINATED, TRUNCATED, StateArrays
from rlkit.episodes import Episode

if TYPE_CHECKING:
    from rlkit.envs.ship.charts import ChartPool

_NO_REPLAY_ROWS: Floats = np.empty((0, 5))


class ShipEvaluator(Evaluator["BaseShipEnv"]):
    batch_size = 128
    records_episodes = True

    def summarize_results(self, results: Sequence[scoring.Case]) -> dict[str, float]:
        return scoring.summarize_cases(results, self.env.settings)


class BaseShipEnv(BatchedEnv):
    render_modes = ("rgb_array",)
    evaluator_type, renderer_type = ShipEvaluator, ShipRenderer
    logs_info = False
    settings: SeaSettings
    # A subclass's compiled kernels. They fill the observations, reward terms and flags of `ids`.
    _write_observations: Callable[[StateArrays, Ids, Array], None]
    _step_envs: Callable[[StateArrays, Ids, Array, Array, Floats, Bools], None]

    def __init__(self, settings: SeaSettings, num_envs: int, threads: int = 1) -> None:
        """Allocate the state. A subclass must set `observation_names` first."""
        super().__init__(settings, num_envs, threads)
        shape = (len(self.observation_names),)
        self.observation_space = spaces.Box(-OBSERVATION_LIMIT, OBSERVATION_LIMIT, shape)
        self.step_seconds = settings.decision_seconds
        self.scenarios: dict[int, Scenario] = {}
        state = simulation.make_empty_state(num_envs, build_rules(settings))
        leg_count = 2 if settings.channel_nm else 1
        self._set_state(simulation.grow_state(state, settings.max_targets + 1, leg_count))
        self._sampler = ScenarioSampler(settings, state.rules)
        self._reserve_capacity(self._sampler.cases)
        self._scenario_source = ShipScenarioSource(settings, self._reserve_capacity)
        self._has_replays = False
        self._chart_pool: ChartPool | None = None
        if settings.has_shore:
            from rlkit.envs.ship import charts

            self._chart_pool = charts.ChartPool()

    @abstractmethod
    def _add_grounding_penalty(self, env_index: int, terms: Floats) -> None: ...

    def _set_state(self, state: simulation.BatchState) -> None:
        self.state, self.state_arrays = state, cast(StateArrays, tuple(state))

    def _reserve_capacity(self, scenarios: Sequence[Scenario]) -> None:
        for ship_count, waypoint_count in {each.waypoints.shape[:2] for each in scenarios}:
            self._set_state(simulation.grow_state(self.state, ship_count, waypoint_count - 1))

    @property
    def scenario_source(self) -> ShipScenarioSource:
        return self._scenario_source

    def _start(self, ids: Ids, options: Mapping[str, object]) -> Array:
        source, episodes = self._scenario_source, self.state.episodes
        if options:
            source.queue_scenarios([source.select_case(options)] * len(ids))
        for env_index in ids.tolist():
            generator = self.generators[env_index]
            scenario = source.pop_scenario() or self._sampler.sample_scenario(generator)
            self.scenarios[env_index], rows = scenario, _NO_REPLAY_ROWS
            if self.settings.is_noisy:
                episodes["rng_state"][env_index] = generator.bit_generator.random_raw(1)
            if pool := self._chart_pool:
                pool.assign_chart(env_index, self._sampler.get_chart(scenario), episodes["grid"])
                if pool.cells is not self.state.cells:
                    self._set_state(self.state._replace(cells=pool.cells))
            if scenario.replay:
                self._has_replays, rows = True, scenario.replay.extrapolate_rows(0)
            simulation.start_episode(self.state_arrays, env_index, scenario.arrays, rows)
        observations = np.empty((len(ids), len(self.observation_names)), np.float32)
        self._write_observations(self.state_arrays, ids, observations)
        return observations

    def _advance(self, actions: Array, ids: Ids) -> Step:
        state, actions = self.state, self._validate_discrete_actions(actions)
        observations = np.empty((len(ids), len(self.observation_names)), np.float32)
        terms, flags = np.zeros((len(ids), len(self.reward_names))), np.empty((4, len(ids)), bool)
        for env_index in ids.tolist() if self._has_replays else ():
            if replay := self.scenarios[env_index].replay:
                rows = replay.extrapolate_rows(state.episodes[env_index].time + self.step_seconds)
                simulation.replay_targets(state.ships[env_index], rows, state.rules)
        self._step_envs(self.state_arrays, ids, actions, observations, terms, flags)
        if pool := self._chart_pool:
            for row in np.flatnonzero(flags[NEAR_LAND]):
                episode, own = state.episodes[ids[row]], state.ships[ids[row], 0]
                segment = np.array([(episode.previous_x, episode.previous_y), (own.x, own.y)])
                if pool.charts[ids[row]].intersects_track(segment):
                    flags[[TERMINATED, TRUNCATED, SUCCESS], row] = True, False, False
                    self._add_grounding_penalty(ids[row], terms[row])
        return Step(observations, terms, flags[TERMINATED], flags[TRUNCATED], flags[SUCCESS])

    def info(self, ids: Ids) -> dict[str, Array]:
        # Unused rows are 0. With NaN, Gymnasium's checker would report equal steps as unequal.
        shape, counts = (len(ids), self.state.ships.shape[1]), np.empty(len(ids), np.int64)
        rows, headings = np.zeros((*shape, 4)), np.zeros(shape)
        simulation.write_info(self.state_arrays, ids, UNITS, rows, headings, counts)
        return {"ships": rows, "headings": headings, "ship_count": counts}

    def judge(self, env_index: int, episode: Episode) -> scoring.Case:
        scenario = self.scenarios[env_index]
        tracks = build_tracks(episode.info, scenario, self.step_seconds)
        return scoring.evaluate_tracks(scenario, tracks, self.settings)

    def frame(self, env_index: int) -> Array:
        from rlkit.envs.ship.graphics.animation import EncounterAnimation

        scenario, ids = self.scenarios[env_index], self.all_ids[env_index : env_index + 1]
        tracks = build_tracks(self.info(ids), scenario, self.step_seconds)
        animation = EncounterAnimation(scenario, tracks, self.settings)
        return animation.render_frame(0, self.state.episodes[env_index].time)
