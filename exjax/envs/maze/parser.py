"""Parses maze files and the built-in layouts."""

import textwrap
from pathlib import Path

import numpy as np

from exjax.envs.maze.geometry import WallGrid
from exjax.errors import InputError

MAX_SIDE = 256
MAX_FILE_BYTES = 2**20


def read_maze_file(path: Path) -> str:
    """Returns the validated rows of `path`, without blank lines or surrounding whitespace."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"{path}: larger than a maze file's limit of 1 MiB")
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: not UTF-8 text; save it as UTF-8") from error

    rows: list[str] = []
    for line_number, line in enumerate(lines, start=1):
        if not (row := line.strip()):
            continue
        if invalid := next((character for character in row if character not in "#.SG"), None):
            raise InputError(
                f"{path}, line {line_number}: {invalid!r} is not "
                "# (wall), . (free), S (start) or G (goal)"
            )
        if rows and len(row) != len(rows[0]):
            raise InputError(
                f"{path}, line {line_number}: {len(row)} cells, expected {len(rows[0])}"
            )
        rows.append(row)
    if not rows:
        raise InputError(f"{path}: the maze is empty")
    if max(len(rows), len(rows[0])) > MAX_SIDE:
        raise InputError(f"{path}: a maze is limited to {MAX_SIDE} by {MAX_SIDE} cells")
    return "\n".join(rows)


def parse_cells(text: str, name: str) -> tuple[WallGrid, np.ndarray]:
    """Returns the walls and [goal, 2] goals of `text`: one character per cell, in an outer wall."""
    grid = _parse_characters(text)
    if (start_count := np.sum(grid == "S")) != 1:
        raise InputError(f"{name}: a maze needs exactly one start S, and this has {start_count}")
    solid = np.pad(grid == "#", 1, constant_values=True)
    walls = _create_wall_grid(
        grid, solid[:-2, 1:-1], solid[2:, 1:-1], solid[1:-1, :-2], solid[1:-1, 2:]
    )
    if not walls.reachable[grid == "G"].all():
        raise InputError(f"{name}: a goal G cannot be reached from the start S")
    return walls, np.argwhere(grid == "G") - walls.start


def parse_drawing(drawing: str) -> WallGrid:
    """Returns the walls of a `drawing` in the format of `layouts.MAZES`."""
    grid = _parse_characters(textwrap.dedent(drawing).strip("\n"))
    vertical, horizontal = grid[::2, 1::2] == "|", grid[1::2, ::2] == "-"
    return _create_wall_grid(
        grid[1::2, 1::2], vertical[:-1], vertical[1:], horizontal[:, :-1], horizontal[:, 1:]
    )


def _parse_characters(text: str) -> np.ndarray:
    """Returns the characters of `text` indexed by [x, y]. The first line has the largest y."""
    lines = text.splitlines()
    width = max(map(len, lines))
    return np.array([list(line.ljust(width)) for line in reversed(lines)]).T


def _create_wall_grid(cells: np.ndarray, *left_right_down_up: np.ndarray) -> WallGrid:
    column, row = np.argwhere(cells == "S")[0].tolist()
    return WallGrid(np.stack(left_right_down_up, -1).reshape(*cells.shape, 2, 2), (column, row))
