"""Figures, rendered without pyplot so that no display or global state is involved."""

import io
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from rlkit.arrays import Array
from rlkit.episodes import Episode
from rlkit.files.atomic import create_file_atomically
from rlkit.rendering.fonts import apply_fallback_fonts

_MAX_LINES = 12


def describe_outcome(episode: Episode) -> str:
    if episode.success:
        outcome = "Success"
    elif episode.terminated:
        outcome = "Ended" if episode.success is None else "Failure"
    else:
        outcome = "Timeout"
    return f"{outcome} after {len(episode.actions):,} steps, return {episode.rewards.sum():.2f}"


def plot_episode(episode: Episode) -> Figure:
    """Plot the observations, actions and cumulative reward. This is the default figure."""
    figure = Figure((8, 6), layout="constrained")
    figure.suptitle(describe_outcome(episode))
    series = {
        "observation": episode.observations,
        "action": episode.actions,
        "return so far": episode.rewards.cumsum(),
    }
    for axes, (name, values) in zip(figure.subplots(3, sharex=True), series.items(), strict=True):
        axes.plot(values.reshape(len(values), -1)[:, :_MAX_LINES], linewidth=1)
        axes.set_ylabel(name)
    axes.set_xlabel("step")
    return figure


def save_figure(figure: Figure, path: Path, **options: Any) -> None:
    with create_file_atomically(path) as partial_path:
        apply_fallback_fonts(figure).savefig(partial_path, **options)


def to_png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    apply_fallback_fonts(figure).savefig(buffer, format="png", dpi=100)
    return buffer.getvalue()


def to_pdf(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    # TrueType, since journals refuse the default Type 3 fonts.
    with matplotlib.rc_context({"pdf.fonttype": 42}):
        apply_fallback_fonts(figure).savefig(buffer, format="pdf", metadata={"CreationDate": None})
    return buffer.getvalue()


def to_rgb(figure: Figure) -> Array:
    canvas = FigureCanvasAgg(apply_fallback_fonts(figure))
    canvas.draw()  # type: ignore[no-untyped-call]
    return np.array(canvas.buffer_rgba())[..., :3].copy()  # type: ignore[no-untyped-call]
