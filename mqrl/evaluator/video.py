"""Streams an environment's pictures into an MP4 or GIF file, so that a long episode takes no memory."""

import contextlib
import subprocess
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from mqrl.envs.ids import needs_extra
from mqrl.errors import BadInput, MqrlError

_ENCODING = {
    # Players want yuv420p, and that wants even sides.
    ".mp4": ["-vf", "pad=ceil(iw/2)*2:ceil(ih/2)*2", "-pix_fmt", "yuv420p", "-preset", "veryfast"],
    # A palette a frame, because one for the whole film would hold all its frames back.
    ".gif": ["-vf", "split[a][b];[a]palettegen=stats_mode=single[p];[b][p]paletteuse=new=1"],
}
_MAX_GIF_FPS = 50  # browsers slow a faster one down to 10


def cannot_render(why: str) -> BadInput:
    return BadInput(
        f"The environment cannot be filmed: {why}. It must take `render_mode`, as must its factory, and "
        'with "rgb_array" its render() must return an array [height, width, 3]. Or leave --video out.'
    )


class Video:
    def __init__(self, file: Path) -> None:
        try:
            import imageio_ffmpeg  # type: ignore[import-untyped]

            self._program = imageio_ffmpeg.get_ffmpeg_exe()
        except (ImportError, RuntimeError):
            raise needs_extra("--video", "video") from None
        self.frames = 0
        self._file = file
        self._encoder: subprocess.Popen[bytes] | None = None
        self._shape: tuple[int, ...] = ()

    def add(self, picture: Any, fps: Any) -> None:
        pixels = _as_rgb(picture)
        if self._encoder is None:
            self._encoder, self._shape = self._start(pixels, fps), pixels.shape
        if pixels.shape != self._shape:
            raise cannot_render(f"its pictures change in size, from {self._shape} to {pixels.shape}")
        assert self._encoder.stdin
        with contextlib.suppress(BrokenPipeError):  # `close` tells why
            self._encoder.stdin.write(pixels.tobytes())
        self.frames += 1

    def close(self) -> None:
        if self._encoder:
            complaint = self._encoder.communicate()[1].decode(errors="replace").strip()
            if self._encoder.returncode:
                raise MqrlError(f"ffmpeg could not write the video: {complaint[-500:]}")

    def _start(self, pixels: np.ndarray, fps: Any) -> "subprocess.Popen[bytes]":
        rate = float(fps) if isinstance(fps, Real) and 0 < float(fps) <= 1000 else 30.0
        rate = min(rate, _MAX_GIF_FPS) if self._file.suffix == ".gif" else rate
        size = f"{pixels.shape[1]}x{pixels.shape[0]}"
        source = ["-f", "rawvideo", "-pix_fmt", "rgb24", "-s", size, "-r", f"{rate:g}", "-i", "-"]
        output = [*_ENCODING[self._file.suffix], f"file:{self._file}"]
        return subprocess.Popen(
            [self._program, "-y", "-loglevel", "error", *source, *output],
            stdin=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )


def _as_rgb(picture: Any) -> np.ndarray:
    """Also takes grey and RGBA pictures, and floats in [0, 1]."""
    if not isinstance(picture, np.ndarray):
        raise cannot_render(f"render() returned {'None' if picture is None else type(picture).__name__}")
    pixels = picture[..., None] if picture.ndim == 2 else picture
    if pixels.ndim != 3 or pixels.shape[2] not in (1, 3, 4) or not pixels.size:
        raise cannot_render(f"render() returned an array of shape {picture.shape}")
    if pixels.dtype != np.uint8:
        is_share = pixels.dtype.kind in "fb" and pixels.max() <= 1
        pixels = np.clip(pixels * (255.0 if is_share else 1.0), 0, 255).astype(np.uint8)
    return np.broadcast_to(pixels[..., :3], (*pixels.shape[:2], 3))
