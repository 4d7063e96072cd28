"""Writes one episode as a video."""

import itertools
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from matplotlib import animation
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from exjax.analysis.plots import draw_walls
from exjax.data.d4rl_writer import Table
from exjax.envs.base import Env
from exjax.errors import InputError
from exjax.runs.storage.output_files import validate_output_file
from exjax.utils.file_io import create_output

MAX_FPS = 30
DPI = 100
WRITERS = {".gif": "pillow", ".mp4": "ffmpeg"}


def validate_video_path(out: str | Path, overwrite: bool) -> Path:
    """Returns `out` as a path, after checking its suffix and that its encoder is installed."""
    path = validate_output_file(out, overwrite)
    if path.suffix not in WRITERS:
        raise InputError(f"{out}: a video's name ends in {' or '.join(WRITERS)}")
    if not animation.writers.is_available(WRITERS[path.suffix]):
        raise InputError(f"{out} needs the program ffmpeg; install it, or ask for a .gif")
    return path


def create_video_output(path: Path | None) -> AbstractContextManager[Path | None]:
    """Yields a temporary path for `write_video`, which replaces `path` if the block succeeds."""
    return nullcontext() if path is None else create_output(path)


def write_video(path: Path, env: Env, steps: Table) -> None:
    """Writes the first episode in `steps` directly to `path`, at real-time speed."""
    if not len(steps["rewards"]):
        raise InputError("no steps for a video: every step had NaN or infinity")
    length = np.argmax(steps["terminals"] | steps["timeouts"]) + 1
    episode = {name: column[:length] for name, column in steps.items()}
    stride = int(np.ceil(1 / (MAX_FPS * env.step_seconds)))
    fps = max(round(1 / (stride * env.step_seconds)), 1)
    rendered_frames = env.frames(episode, stride) if env.frames else None
    frames = rendered_frames or _render_trajectory(env, episode, stride)

    first_frame = next(frames)
    figure = Figure(figsize=np.divide(first_frame.shape[1::-1], DPI).tolist(), dpi=DPI)
    image = figure.figimage(first_frame)
    writer = animation.writers[WRITERS[path.suffix]](fps=fps)
    with writer.saving(figure, path, DPI):
        for frame in itertools.chain([first_frame], frames):
            image.set_data(frame)
            writer.grab_frame()


def _render_trajectory(env: Env, episode: Table, stride: int) -> Iterator[np.ndarray]:
    """Yields top-down frames of the trajectory so far, with any goal and plan."""
    if env.bins is None:
        raise InputError("this environment has no video, since it has neither frames nor bins")
    canvas = FigureCanvasAgg(Figure(figsize=(4, 4), dpi=DPI))
    margin = 0.2 if env.bins.indices else 0.03  # For the axis labels.
    axes = canvas.figure.add_axes((margin, margin, 0.97 - margin, 0.97 - margin))
    draw_walls(axes, env)
    axes.axis(env.bins.extent)
    obs = jnp.concatenate([episode["observations"][:1], episode["next_observations"]])
    positions = np.asarray(env.position(obs))
    (line,) = axes.plot([], [], "o-", markevery=[-1])
    (plan,) = axes.plot([], [], ".-")
    if "infos/goal" in episode:
        axes.plot(*env.position(jnp.asarray(episode["infos/goal"][0])), "*", markersize=14)
    for count in range(1, len(positions) + 1, stride):
        line.set_data(*positions[:count].T)
        if "infos/plan" in episode:
            plan.set_data(*episode["infos/plan"][:count][-1].T)
        canvas.draw()
        yield np.array(canvas.buffer_rgba())
