"""The 3-D scene of a crane. The steel structure is visual only, and is not simulated."""

from collections.abc import Mapping

import numpy as np
from PIL import Image

from rlkit.arrays import Floats
from rlkit.envs.crane.graphics.canvas import (
    Camera,
    Shape,
    make_box,
    make_face,
    make_line,
    make_segmented_line,
    make_truss,
    project_shadow,
)
from rlkit.envs.crane.settings import CraneSettings, SlewingSettings

_SKY, _GROUND, _GRID, _SHADE = (226, 236, 245), (214, 212, 205), (200, 198, 190), (178, 177, 172)
_STEEL, _DARK, _CAB = (240, 170, 20), (55, 58, 64), (60, 130, 200)
_LOAD, _GOAL, _TRAIL, _CONCRETE = (215, 70, 45), (30, 150, 80), (225, 120, 90), (170, 170, 170)
_UP = np.array([0.0, 0, 1])


class Scene:
    """`positions` is an episode's `info`. Without slings, the load is at the hook."""

    def __init__(
        self, config: CraneSettings, positions: Mapping[str, Floats], size: tuple[int, int]
    ) -> None:
        trolleys = positions["trolley"]
        loads = positions.get("load", positions["hook"])
        goal = positions["goal"][0]
        self._config, self._trolleys, self._loads, self._goal = config, trolleys, loads, goal
        self._hooks = positions["hook"]
        # The structure's length scale, in metres.
        spread = np.ptp(loads[:, :2], axis=0).max()
        self._unit = unit = float(max(trolleys[0, 2] / 10, spread / 12))
        self._floor = float(loads[:, 2].min()) - 1.6 * unit
        visited = np.vstack([trolleys, loads, goal])
        self._low, self._high = visited.min(0) - 3 * unit, visited.max(0) + 3 * unit
        extremes = [*trolleys.argmin(0), *trolleys.argmax(0)]
        shapes = [shape for step in extremes for shape in self._build_structure(step)]
        subject = np.vstack(
            [
                *(shape.points.reshape(-1, 3) for shape in shapes),
                loads,
                goal * [1, 1, 0] + self._floor * _UP,
            ]
        )
        bearing = -0.5
        if isinstance(config, SlewingSettings):
            bearing = np.arctan2(goal[1], goal[0]) - 1.0
        self._camera = Camera(subject, bearing, size)
        self._ground = self._build_ground(subject)

    def render_image(self, step: int) -> Image.Image:
        structure = self._build_structure(step)
        shadows = [project_shadow(shape, self._floor, _SHADE) for shape in structure]
        trail = project_shadow(
            make_line(self._loads[: step + 1].repeat(2, 0), _TRAIL, 0.07 * self._unit),
            self._floor,
            _TRAIL,
        )
        return self._camera.render_image(
            _SKY, [*self._ground, *shadows, *self._build_goal_marker(), trail], structure
        )

    def _build_ground(self, subject: Floats) -> list[Shape]:
        slab = 2 * self._unit
        xs, ys = (
            np.arange(subject[:, k].min() - 2 * slab, subject[:, k].max() + 3 * slab, slab)
            for k in range(2)
        )
        corners = [(xs[i], ys[j], self._floor) for i, j in ((0, 0), (-1, 0), (-1, -1), (0, -1))]
        lines = [[(x, y, self._floor) for y in ys[[0, -1]]] for x in xs]
        lines += [[(x, y, self._floor) for x in xs[[0, -1]]] for y in ys]
        shapes = [make_face(corners, _GROUND), make_line(lines, _GRID, 0.01)]
        if not isinstance(self._config, SlewingSettings):
            for y in self._low[1], self._high[1]:
                shapes.append(
                    make_line([(x, y, self._floor) for x in xs[[0, -1]]], _DARK, 0.14 * self._unit)
                )
        return shapes

    def _build_goal_marker(self) -> list[Shape]:
        angles = np.linspace(0, 2 * np.pi, 41)
        circle = np.column_stack([np.cos(angles), np.sin(angles), 0 * angles])
        center = np.append(self._goal[:2], self._floor)
        return [
            make_line(center + 1.3 * self._unit * circle, _GOAL, 0.1 * self._unit),
            make_face(center + self._config.success_radius * circle, _GOAL),
        ]

    def _build_structure(self, step: int) -> list[Shape]:
        trolley, hook, unit = self._trolleys[step], self._hooks[step], self._unit
        slews = isinstance(self._config, SlewingSettings)
        yaw = float(np.arctan2(trolley[1], trolley[0])) if slews else 0.0
        load, size = self._loads[step], unit
        rigging: list[Shape] = []
        if self._config.has_slings:
            # The load is simulated as a point, so its box is small enough to hang below the hook.
            size = min(unit, float(np.linalg.norm(load - hook)))
            corners = [
                load + size * np.array([x, y, 0.5]) for x in (-0.6, 0.6) for y in (-0.6, 0.6)
            ]
            rigging = [make_line([hook, corner], _DARK, 0.04 * unit) for corner in corners]
            rigging += make_box(hook, size * np.array([0.3, 0.3, 0.45]), _STEEL)
        return [
            *(self._build_tower(trolley, yaw) if slews else self._build_gantry(trolley)),
            *make_box(trolley + 0.2 * unit * _UP, unit * np.array([1.5, 1.5, 0.55]), _CAB, yaw),
            make_segmented_line(np.linspace(trolley, hook, 7), _DARK, 0.07 * unit),
            *rigging,
            *make_box(load, size * np.array([1.4, 1.4, 1]), _LOAD),
        ]

    def _build_gantry(self, trolley: Floats) -> list[Shape]:
        unit, x, height = self._unit, trolley[0], trolley[2] + self._unit
        near, far, sill = self._low[1], self._high[1], self._floor + 0.7 * unit
        shapes = make_truss((x, near - unit, height), (x, far + unit, height), unit, _STEEL)
        for y in near, far:
            shapes += make_box((x, y, sill), unit * np.array([6, 0.7, 0.5]), _STEEL)
            for foot in x - 2.4 * unit, x + 2.4 * unit:
                shapes += make_truss(
                    (foot, y, sill), (x, y, height - 0.5 * unit), 0.55 * unit, _STEEL
                )
                shapes += make_box(
                    (foot, y, sill - 0.45 * unit), unit * np.array([1.1, 0.5, 0.45]), _DARK
                )
        return shapes

    def _build_tower(self, trolley: Floats, yaw: float) -> list[Shape]:
        assert isinstance(self._config, SlewingSettings)
        unit, jib = self._unit, self._config.jib_length
        radial, hub = np.array([np.cos(yaw), np.sin(yaw), 0]), (trolley[2] + unit) * _UP
        apex, tail = hub + 5 * unit * _UP, hub - 0.28 * jib * radial
        return [
            *make_box(
                (self._floor + 0.3 * unit) * _UP, unit * np.array([3.6, 3.6, 0.6]), _CONCRETE
            ),
            *make_truss((self._floor + 0.6 * unit) * _UP, hub, 1.4 * unit, _STEEL),
            *make_truss(hub, apex, 0.7 * unit, _STEEL),
            *make_truss(tail, hub + jib * radial, unit, _STEEL),
            *(
                make_line([apex, end + 0.5 * unit * _UP], _DARK, 0.06 * unit)
                for end in (tail, hub + 0.6 * jib * radial)
            ),
            *make_box(
                tail + unit * (radial - 0.8 * _UP), unit * np.array([2, 1.2, 2.2]), _CONCRETE, yaw
            ),
            *make_box(
                hub + unit * (1.5 * radial - 1.4 * _UP), unit * np.array([1.4, 1.3, 1.5]), _CAB, yaw
            ),
        ]
