import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import load_reference_data
from hypothesis import given
from hypothesis import strategies as st

import exjax
from exjax.envs.maze.layouts import MAZES
from exjax.utils import registry

ENVS = {name: exjax.make_env(f"maze:{name}") for name in MAZES}
MOVES = {name: jax.jit(jax.vmap(env.walls.move_point)) for name, env in ENVS.items()}
ROOM = "#####\n#S..#\n#.#G#\n#####\n"


def get_column(rows, name):
    return np.array([row[name] for row in rows], np.float32)


def test_registry_lists_every_layout():
    assert registry.ENVIRONMENTS["maze"].names[:-1] == list(MAZES)


def test_moves_match_reference_data():
    data = load_reference_data("maze_moves.json")
    assert sum(map(len, data["moves"].values())) == 1050
    for kind, expected_key in (("moves", "next"), ("leaks", "watertight_next")):
        for name, rows in data[kind].items():
            rows = [rows] if isinstance(rows, dict) else rows
            next_positions = MOVES[name](get_column(rows, "position"), get_column(rows, "action"))
            np.testing.assert_allclose(next_positions, get_column(rows, expected_key), atol=1e-5)


@pytest.mark.parametrize("name", MAZES)
def test_bins_and_start_distribution_match_paper(name):
    reference, env = load_reference_data("mazes.json")["mazes"][name], ENVS[name]
    assert env.bins.size == reference["bin_size"]
    assert list(env.bins.reachable.shape) == reference["grid_shape"]
    assert env.bins.reachable.sum() == reference["true_free_bins"]
    starts = jax.vmap(env.reset)(jax.random.split(jax.random.key(0), 3000))[1]
    box = np.sort(np.ravel(list(jax.tree.leaves(reference["start_box"]))))
    np.testing.assert_allclose(np.sort([*starts.min(0), *starts.max(0)]), box, atol=0.005)


def is_connected(walls, start, end):
    """Returns whether an open path of at most one step per axis joins `start` and `end`."""

    def is_open(cell, axis):
        step = end[axis] - cell[axis]
        return step == 0 or not walls.closed[(*cell, axis, int(step > 0))]

    by_x, by_y = (end[0], start[1]), (start[0], end[1])
    return (is_open(start, 0) and is_open(by_x, 1)) or (is_open(start, 1) and is_open(by_y, 0))


# Halves and quarters aim moves exactly at corners and along walls.
EXACT_VALUES = st.sampled_from([-1.0, -0.5, -0.25, 0.0, 0.25, 0.5, 1.0])
DISPLACEMENTS = (
    EXACT_VALUES | st.floats(-1, 1, width=32) | EXACT_VALUES.map(lambda x: x * (1 - 2**-23))
)


@given(
    st.sampled_from(list(MAZES)),
    st.lists(st.tuples(DISPLACEMENTS, DISPLACEMENTS), min_size=8, max_size=25),
)
def test_no_move_passes_through_a_wall(name, actions):
    walls = ENVS[name].walls
    positions = (np.argwhere(walls.reachable) - walls.start).astype(np.float32)
    for action in actions:
        next_positions = np.asarray(
            MOVES[name](positions, np.broadcast_to(np.float32(action), positions.shape))
        )
        assert np.all(np.abs(next_positions - np.round(next_positions)) < 0.5)
        before, after = (np.round(p).astype(int) + walls.start for p in (positions, next_positions))
        assert np.abs(after - before).max() <= 1
        assert all(is_connected(walls, *cells) for cells in zip(before, after, strict=True))
        positions = next_positions


def test_coverage_counts_reachable_bins_only(tmp_path):
    (path := tmp_path / "sealed.txt").write_text("S.#.\n")
    bins = exjax.make_env(f"maze:{path}", bin_size=0.5).bins
    points = jnp.array([[0.1, 0.1], [0.2, 0.2], [1.3, -0.3], [3.0, 0.0], [-0.3, 0.3]])
    counted = jnp.array([True, True, True, True, False])
    visits = bins.count(jnp.zeros(bins.reachable.shape, int), points, counted)
    assert bins.coverage(np.asarray(visits)) == 2 / 8


@pytest.mark.parametrize(
    "content",
    [
        ROOM.replace("\n", "\r\n").encode(),
        ROOM.encode("utf-8-sig"),
        ROOM.replace("\n", " \t\n\n").encode(),
        ROOM.strip().encode(),
    ],
)
def test_maze_file_ignores_bom_and_whitespace(tmp_path, content):
    (path := tmp_path / "room.txt").write_bytes(content)
    env = exjax.make_env(f"maze:{path}")
    assert env.source == ROOM.strip()
    assert env.goals.tolist() == [[2, -1]]
    assert env.step(jnp.array([2.0, 0.0]), jnp.array([0.0, -0.9]))[1].reward == 1
    assert env.step(jnp.array([1.0, 0.0]), jnp.array([0.0, -0.9]))[1].obs[1] > -0.5


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (b"S..\n..\n", "line 2: 2 cells"),
        (b"\nS.x\n", "line 2: 'x'"),
        (b"...\n", "exactly one start"),
        (b"S.S\n", "exactly one start"),
        (b"S#G\n", "cannot be reached"),
        (b"S.\xff\n", "not UTF-8"),
        (b"S" + b"." * 300, "limited to 256"),
    ],
)
def test_malformed_maze_file_error_names_cause(tmp_path, content, message):
    (path := tmp_path / "bad.txt").write_bytes(content)
    with pytest.raises(exjax.InputError, match=message):
        exjax.make_env(f"maze:{path}")
