"""A 3-D renderer of boxes and lines that uses the painter's algorithm, without OpenGL."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageDraw

from rlkit.arrays import Floats

Color = tuple[int, int, int]
# The supersampling factor for antialiasing.
_OVERSAMPLING = 2
_SUN = np.array([-0.3, -0.4, 0.87])
_CORNERS = np.array(list(itertools.product((-0.5, 0.5), repeat=3)))
_FACES = np.array(
    [[0, 1, 3, 2], [4, 6, 7, 5], [0, 4, 5, 1], [2, 3, 7, 6], [0, 2, 6, 4], [1, 5, 7, 3]]
)


class Shape(NamedTuple):
    """Polygons if `width` is 0, else lines `width` metres wide. `points` is (n, vertices, 3)."""

    points: Floats
    color: Color
    width: float = 0.0


def make_line(points: ArrayLike, color: Color, width: float) -> Shape:
    """Return one polyline, or several with the same number of points."""
    return Shape(np.array(points, float, ndmin=3), color, width)


def make_face(corners: ArrayLike, color: Color) -> Shape:
    return make_line(corners, color, 0.0)


def make_box(center: ArrayLike, size: ArrayLike, color: Color, yaw: float = 0.0) -> list[Shape]:
    """Return the faces of an upright box, rotated by `yaw` radians about the vertical."""
    cosine, sine = np.cos(yaw), np.sin(yaw)
    corners = _CORNERS * size @ [[cosine, sine, 0], [-sine, cosine, 0], [0, 0, 1]]
    sides = corners[_FACES]
    outward = sides.mean(1) / np.linalg.norm(sides.mean(1), axis=1, keepdims=True)
    colors = np.outer(0.74 + 0.28 * outward @ _SUN, color).astype(int).tolist()
    return [
        make_face(side, tuple(shaded)) for side, shaded in zip(sides + center, colors, strict=True)
    ]


def make_truss(start: ArrayLike, end: ArrayLike, side: float, color: Color) -> list[Shape]:
    """Return four chords with diagonal bracing on each side."""
    first, along = np.array(start, float), np.subtract(end, start)
    across = np.cross(along, [0, 0, 1]) if np.hypot(*along[:2]) else np.array([1.0, 0, 0])
    axes = np.array([across, np.cross(along, across)])
    axes *= side / 2 / np.linalg.norm(axes, axis=1, keepdims=True)
    bays = max(round(np.linalg.norm(along) / side), 1)
    nodes = first + np.linspace(0, 1, bays + 1)[:, np.newaxis] * along
    chords = nodes + (np.array([[1, 1], [1, -1], [-1, -1], [-1, 1]]) @ axes)[:, np.newaxis]
    zigzags = np.where(np.arange(bays + 1)[:, np.newaxis] % 2, chords, np.roll(chords, 1, 0))
    return [
        make_segmented_line(chords, color, 0.13 * side),
        make_segmented_line(zigzags, color, 0.06 * side),
    ]


def make_segmented_line(lines: Floats, color: Color, width: float) -> Shape:
    """Split polylines into segments, so that each is sorted by its own depth."""
    ends = np.stack([lines[..., :-1, :], lines[..., 1:, :]], -2)
    return make_line(ends.reshape(-1, 2, 3), color, width)


def project_shadow(shape: Shape, ground: float, color: Color) -> Shape:
    """Project `shape` vertically onto the height `ground`, which shows its horizontal position."""
    return Shape(shape.points * [1, 1, 0] + [0, 0, ground], color, shape.width)


class Camera:
    """A camera that frames the points `subject` from the azimuth `bearing`, in radians."""

    def __init__(self, subject: Floats, bearing: float, size: tuple[int, int]) -> None:
        self._size = size
        center = (subject.min(0) + subject.max(0)) / 2
        span = np.linalg.norm(np.ptp(subject, axis=0))
        back = np.array([np.cos(bearing), np.sin(bearing), 0.42])
        back /= np.linalg.norm(back)
        right = np.array([-np.sin(bearing), np.cos(bearing), 0])
        self._eye = center + 1.8 * span * back
        self._axes = np.array([right, -np.cross(back, right), -back])
        self._zoom, self._center = 1.0, np.zeros(2)
        projected = self._project_points(subject)[0]
        self._zoom = 0.9 * _OVERSAMPLING * (size / np.ptp(projected, axis=0)).min()
        self._center = (
            _OVERSAMPLING * np.array(size) / 2
            - self._zoom * (projected.min(0) + projected.max(0)) / 2
        )

    def _project_points(self, points: Floats) -> tuple[Floats, Floats]:
        camera_points = (points - self._eye) @ self._axes.T
        depths = camera_points[..., 2:].clip(0.1)
        return self._center + self._zoom * camera_points[..., :2] / depths, depths

    def render_image(
        self, sky: Color, ground: Sequence[Shape], objects: Sequence[Shape]
    ) -> Image.Image:
        """Draw `ground` in the given order, then `objects` from back to front."""
        image = Image.new(
            "RGB", (_OVERSAMPLING * self._size[0], _OVERSAMPLING * self._size[1]), sky
        )
        draw = ImageDraw.Draw(image)
        for _, outline, color, pixels in self._project_shapes(ground) + sorted(
            self._project_shapes(objects)
        ):
            if pixels:
                draw.line(outline, color, pixels)
            else:
                draw.polygon(outline, color)
        return image.reduce(_OVERSAMPLING)

    def _project_shapes(
        self, shapes: Sequence[Shape]
    ) -> list[tuple[float, list[float], Color, int]]:
        """Return each primitive's negated depth, outline, color and width in pixels."""
        primitives: list[tuple[float, list[float], Color, int]] = []
        for points, color, width in shapes:
            projected, depths = self._project_points(points)
            depths = depths.sum((1, 2)) / points.shape[1]
            pixels = np.maximum(width * self._zoom / depths + 0.5, 2 * bool(width)).astype(int)
            outlines = projected.reshape(len(projected), -1).tolist()
            primitives += zip(
                (-depths).tolist(), outlines, itertools.repeat(color), pixels.tolist()
            )
        return primitives
