"""Writes frames as mp4, through ffmpeg, or as GIF."""

import contextlib
import importlib
import itertools
import shutil
import subprocess
import tempfile
from collections.abc import Iterable
from pathlib import Path

from PIL import Image

from dnnlib.errors import InputError, ReportedError
from dnnlib.files import atomic_write
from dnnlib.spelling import pip_install

_FRAMES_A_SECOND = 25  # a GIF counts hundredths of a second
_MAX_GIF_PIXELS = 1 << 30  # Pillow holds all the frames


def find_ffmpeg() -> str:
    """One that has just encoded a frame."""
    programs = [shutil.which("ffmpeg")]
    with contextlib.suppress(ImportError, RuntimeError):
        programs.insert(0, importlib.import_module("imageio_ffmpeg").get_ffmpeg_exe())
    problem = "There is no ffmpeg to write mp4 with."
    for program in filter(None, programs):
        try:
            with tempfile.NamedTemporaryFile() as trial:
                _encode(program, [Image.new("RGB", (16, 16))], trial.name)
            return program
        except (ReportedError, OSError) as error:
            problem = f"{program} does not work: {error}"
    raise InputError(f"{problem} Install one with: {pip_install('imageio-ffmpeg')}")


def write_mp4(path: Path, frames: Iterable[Image.Image], ffmpeg: str) -> None:
    with atomic_write(path) as file:
        _encode(ffmpeg, frames, file.name)  # by name, since it seeks


def check_gif(frames: int, side: int) -> None:
    if frames * side**2 > _MAX_GIF_PIXELS:
        raise InputError(
            f"A GIF of {side} px may have {_MAX_GIF_PIXELS // side**2:,} frames, and this would have {frames:,}. "
            "Write mp4, or lower --frames."
        )


def write_gif(path: Path, frames: Iterable[Image.Image]) -> None:
    rest = iter(frames)
    with atomic_write(path) as file:
        next(rest).save(file, "GIF", save_all=True, append_images=rest, duration=1000 // _FRAMES_A_SECOND, loop=0)


def _encode(ffmpeg: str, frames: Iterable[Image.Image], name: str) -> None:
    rest = iter(frames)
    first = next(rest)
    # The codec is ffmpeg's choice: H.264 where it has that. Players guess the colours wrongly unless they are named.
    options = (
        f"-loglevel error -y -f rawvideo -pix_fmt rgb24 -s {first.width}x{first.height} -r {_FRAMES_A_SECOND} -i - "
        "-pix_fmt yuv420p -colorspace smpte170m -crf 17 -q:v 2 -movflags +faststart -f mp4"
    )
    with tempfile.TemporaryFile() as log:
        command = [ffmpeg, *options.split(), f"file:{name}"]
        with (
            contextlib.suppress(BrokenPipeError),
            subprocess.Popen(command, stdin=subprocess.PIPE, stderr=log) as child,
        ):
            assert child.stdin
            for frame in itertools.chain([first], rest):
                child.stdin.write(frame.convert("RGB").tobytes())
        if child.wait():
            log.seek(0)
            last_line = log.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise ReportedError(f"ffmpeg ended with status {child.returncode} ({last_line or 'no message'}).")
