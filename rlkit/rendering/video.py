"""Writing a video as a GIF or an MP4."""

from contextlib import closing
from pathlib import Path

import numpy as np
from PIL import Image

from rlkit.batched import Video
from rlkit.errors import require_extra
from rlkit.files.atomic import create_file_atomically

VIDEO_SUFFIXES = ".gif", ".mp4"
# Pillow holds a whole GIF in memory.
_MAX_GIF_FRAMES = 1001


def save_video(video: Video, path: Path) -> None:
    with create_file_atomically(path) as partial_path:
        (_save_gif if path.suffix.lower() == ".gif" else _save_mp4)(video, partial_path)


def _save_mp4(video: Video, path: Path) -> None:
    with require_extra("video", "Writing an MP4"):
        import imageio.v2
        import imageio_ffmpeg
    with imageio.v2.get_writer(path, fps=video.fps, macro_block_size=2) as writer:
        for frame in video.frames:
            writer.append_data(frame)
    # imageio ignores ffmpeg's exit status. The index comes last, so a truncated file will not open.
    with closing(imageio_ffmpeg.read_frames(path)) as written:
        next(written)


def _save_gif(video: Video, path: Path) -> None:
    """Write a GIF. Frames are subsampled to at most `_MAX_GIF_FRAMES`, which speeds it up."""
    images: list[Image.Image] = []
    stride = 1
    for index, frame in enumerate(video.frames):
        if index % stride == 0:
            images.append(Image.fromarray(frame))
        if len(images) > _MAX_GIF_FRAMES:
            images, stride = images[::2], 2 * stride
    # With a shared palette, static regions are stored once.
    samples = np.vstack([np.asarray(each) for each in images[:: max(len(images) // 3, 1)]])
    palette = Image.fromarray(samples).quantize(255, Image.Quantize.MAXCOVERAGE, kmeans=2)
    first, *rest = (each.quantize(palette=palette, dither=Image.Dither.NONE) for each in images)
    first.save(path, save_all=True, append_images=rest, duration=1000 / video.fps, loop=0)
