"""The `rgb_array` frame: top and side views of the crane, rendered without OpenGL."""

import numpy as np
from PIL import Image, ImageDraw

from rlkit.arrays import Array, Floats
from rlkit.envs.crane.settings import CraneSettings, SlewingSettings

_PANEL, _MARGIN = 400, 20


def render_frame(
    config: CraneSettings, trolley: Floats, hook: Floats, load: Floats, goal: Floats
) -> Array:
    image = Image.new("RGB", (2 * _PANEL, _PANEL), "white")
    draw = ImageDraw.Draw(image)
    scale = (_PANEL - 2 * _MARGIN) / max(*config.extent, trolley[2])
    half_x, half_y = config.extent[0] / 2, config.extent[1] / 2
    height = trolley[2]

    def project_top(x: float, y: float, z: float) -> tuple[float, float]:
        return _PANEL / 2 + scale * x, _PANEL / 2 - scale * y

    def project_side(x: float, y: float, z: float) -> tuple[float, float]:
        return 1.5 * _PANEL + scale * x, _PANEL / 2 - scale * (z - height / 2)

    corners = [project_top(-half_x, half_y, 0), project_top(half_x, -half_y, 0)]
    if isinstance(config, SlewingSettings):
        draw.ellipse(corners, outline="grey")
        tip = trolley * half_x / np.hypot(*trolley[:2])
        draw.line([project_top(0, 0, 0), project_top(*tip)], "silver", 4)
    else:
        draw.rectangle(corners, outline="grey")
        draw.line([project_top(trolley[0], y, 0) for y in (-half_y, half_y)], "silver", 4)
    draw.line([project_side(x, 0, height) for x in (-half_x, half_x)], "silver", 4)
    for panel, (title, project) in enumerate(
        [("from above", project_top), ("from the side", project_side)]
    ):
        draw.text((panel * _PANEL + _MARGIN, 4), title, "black")
        draw.circle(project(*goal), max(7, scale * config.success_radius), outline="green", width=2)
        draw.line([project(*trolley), project(*hook), project(*load)], "black", 2)
        draw.circle(project(*trolley), 5, "steelblue")
        draw.circle(project(*hook), 2, "black")
        draw.circle(project(*load), 4, "darkorange")
    return np.array(image)
