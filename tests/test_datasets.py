import itertools
import json
import re
import shutil
import tracemalloc
import warnings

import h5py
import jax
import numpy as np
import pytest
from helpers import find_shared_file
from hypothesis import given
from hypothesis import strategies as st

import exjax
from exjax.data import d4rl_writer, loading, trajectory_sampling


def make_counting_table(lengths=(5, 1, 9, 30), terminal=(False, True, True, False)):
    """Returns a table whose observations are (1000·episode + step, 1000·episode − step, 7)."""
    episode = np.repeat(np.arange(len(lengths)), lengths)
    step = np.concatenate([np.arange(length) for length in lengths])
    obs = np.stack([1000 * episode + step, 1000 * episode - step, np.full(len(step), 7)], -1)
    last, terminal = step + 1 == np.array(lengths)[episode], np.array(terminal)[episode]
    return {
        "observations": np.float32(obs),
        "next_observations": np.float32(obs + np.array([1, -1, 0])),
        "actions": np.float32(np.sin(obs[:, :2])),
        "rewards": np.float32(step),
        "terminals": last & terminal,
        "timeouts": last & ~terminal,
    }


def write_hdf5(path, table):
    with h5py.File(path, "w") as file:
        for name, column in table.items():
            if column is not None:
                file[name] = column
    return path


def load_as_table(source, env=None):
    return d4rl_writer.from_buffer(exjax.load_dataset(source, env))


def write_minari_dataset(directory, table):
    (directory / "data").mkdir(parents=True)
    stops = np.flatnonzero(table["terminals"] | table["timeouts"]) + 1
    columns = {}
    for index, (start, stop) in enumerate(itertools.pairwise([0, *stops])):
        part = {name: column[start:stop] for name, column in table.items()}
        columns |= {
            f"episode_{index}/observations": [
                *part["observations"],
                part["next_observations"][-1],
            ],
            f"episode_{index}/actions": part["actions"],
            f"episode_{index}/rewards": part["rewards"],
            f"episode_{index}/terminations": part["terminals"],
            f"episode_{index}/truncations": part["timeouts"],
        }
    write_hdf5(directory / "data" / "main_data.hdf5", columns)
    (directory / "data" / "metadata.json").write_text(json.dumps({"data_format": "hdf5"}))
    return directory


@pytest.mark.parametrize(
    "change",
    [
        lambda t: {},
        lambda t: {name: np.float64(column) for name, column in t.items()},
        lambda t: {name: t[name][:, None] for name in ("rewards", "terminals", "timeouts")},
        lambda t: {"timeouts": None, "episode_terminals": np.float32(t["timeouts"])},
        lambda t: {"timeouts": np.append(t["timeouts"][:-1], False)},
        lambda t: {"metadata/algorithm": "SAC", "infos": np.zeros(3), "version": 1.0},
    ],
)
@pytest.mark.filterwarnings("error")
def test_equivalent_file_layouts_load_identically(change, tmp_path):
    table = make_counting_table()
    np.testing.assert_equal(
        load_as_table(write_hdf5(tmp_path / "f.h5", table | change(table))), table
    )


@given(st.lists(st.tuples(st.integers(1, 30), st.booleans()), max_size=6), st.booleans())
def test_no_step_spans_a_reset(episodes, has_next_obs):
    table = make_counting_table(*zip(*episodes, (40, False), strict=True))
    source = table if has_next_obs else {k: v for k, v in table.items() if k != "next_observations"}
    actual = d4rl_writer.from_buffer(loading.load_table(source, "table", None))
    is_step = has_next_obs | ~table["timeouts"]  # Without the column, a timeout has no successor.
    for name in ("observations", "actions", "rewards", "terminals"):
        np.testing.assert_array_equal(actual[name], table[name][is_step])
    steps = (actual["next_observations"] - actual["observations"])[~actual["terminals"]]
    np.testing.assert_array_equal(np.unique(steps, axis=0), [[1, -1, 0]])


@pytest.mark.parametrize("dropped", [[], ["next_observations"]])
def test_unflagged_jump_warns_and_splits_episode(dropped, tmp_path):
    table = make_counting_table((30, 30), (False, False)) | dict.fromkeys(["timeouts", *dropped])
    with pytest.warns(UserWarning, match=r"f\.h5: the state jumps with no flag .* after row 29"):
        buffer = exjax.load_dataset(write_hdf5(tmp_path / "f.h5", table))
    assert buffer.episodes.length[0].tolist() == [30 - len(dropped)] * 2


@pytest.mark.filterwarnings("ignore:.*are clipped")
def test_actions_are_normalized_by_env_range_or_data_range(tmp_path):
    table = make_counting_table()
    wide_action_file = write_hdf5(tmp_path / "f.h5", table | {"actions": 3 * table["actions"]})
    expected = table["actions"] / np.abs(table["actions"]).max(0)
    np.testing.assert_allclose(load_as_table(wide_action_file)["actions"], expected, atol=1e-6)
    torque_file = write_hdf5(tmp_path / "g.h5", table | {"actions": 3 * table["actions"][:, 0]})
    np.testing.assert_allclose(
        load_as_table(torque_file, "gymnasium:Pendulum-v1")["actions"],
        np.clip(1.5 * table["actions"][:, :1], -1, 1),
        atol=1e-6,
    )


@pytest.mark.filterwarnings("ignore:.*(inside the environment's walls|only at 'terminals')")
@pytest.mark.parametrize("flag", ["timeouts", "terminals"])
def test_maze2d_flags_do_not_split_episodes(flag, tmp_path):
    obs = np.linspace(np.zeros(4), np.ones(4), 100)
    flags = np.arange(100) % 10 == 9
    table = {"observations": obs, "actions": obs[:, :2], "rewards": 0 * flags, flag: flags}
    file = write_hdf5(tmp_path / "f.h5", {"terminals": 0 * flags} | table)
    assert exjax.load_dataset(file, "d4rl:maze2d-umaze").episode_count == 1
    assert exjax.load_dataset(file).episode_count == 10


def test_antmaze_consecutive_terminals_do_not_split_episodes(tmp_path):
    step = np.arange(2002) % 1001
    obs, at_goal = np.outer(step / 100, np.ones(29)), step > 900
    table = {"observations": obs, "actions": np.zeros((2002, 8)), "rewards": at_goal}
    file = write_hdf5(tmp_path / "f.h5", table | {"terminals": at_goal, "timeouts": step == 1000})
    assert exjax.load_dataset(file, "d4rl:antmaze-large").episodes.length[0].tolist() == [1001] * 2


def with_nan(column):
    return np.where(np.arange(len(column))[:, None] == 12, np.nan, column)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: {"actions": None}, "missing key 'actions'; found next_observations"),
        (lambda t: {"rewards": t["rewards"][1:]}, "'rewards' has 44 rows, expected 45"),
        (lambda t: {"actions": with_nan(t["actions"])}, "'actions' has NaN or infinity in row 12"),
        (lambda t: {"observations": with_nan(t["observations"])}, "'observations' has NaN"),
        (lambda t: {"rewards": t["actions"]}, "'rewards' has shape (45, 2)"),
        (lambda t: {"observations": np.zeros((45, 4, 4))}, "'observations' is not an array"),
        (lambda t: {name: column[:0] for name, column in t.items()}, "the dataset has no step"),
        (lambda t: {}, "observations and actions have sizes (3, 2), and the environment's"),
    ],
)
def test_invalid_file_error_names_path_and_cause(change, message, tmp_path):
    file = write_hdf5(tmp_path / "bad.h5", make_counting_table() | change(make_counting_table()))
    with pytest.raises(exjax.InputError, match=re.escape(f"{file}: {message}")):
        exjax.load_dataset(file, "d4rl:maze2d-umaze")


def test_truncated_or_missing_file_error_names_path(tmp_path):
    file = write_hdf5(tmp_path / "cut.h5", make_counting_table())
    file.write_bytes(file.read_bytes()[:-500])
    with pytest.raises(exjax.InputError, match=r"cut\.h5: not a valid HDF5 file.*truncated"):
        exjax.load_dataset(file)
    with pytest.raises(exjax.InputError, match=r"gone\.h5: no such file"):
        exjax.load_dataset(tmp_path / "gone.h5")
    with pytest.raises(exjax.InputError, match="neither a run nor a Minari dataset"):
        exjax.load_dataset(tmp_path)


def test_minari_episodes_load_in_numeric_order(tmp_path):
    table = make_counting_table(range(1, 13), np.arange(12) % 3 == 0)
    np.testing.assert_equal(load_as_table(write_minari_dataset(tmp_path, table)), table)
    with h5py.File(tmp_path / "data" / "main_data.hdf5", "a") as file:
        file["episode_10/rewards"][2] = np.inf
    with pytest.raises(
        exjax.InputError, match="episode 10: 'rewards' has NaN or infinity in row 2"
    ):
        exjax.load_dataset(tmp_path)


def test_run_directory_and_exported_file_load_identically(finished_run, tmp_path):
    exjax.export(finished_run, tmp_path / "f.h5")
    stored = d4rl_writer.from_buffer(exjax.load(finished_run).buffer)
    np.testing.assert_equal(load_as_table(finished_run), stored)
    np.testing.assert_equal(load_as_table(tmp_path / "f.h5"), stored)


@pytest.mark.filterwarnings("error")
def test_d3rlpy_pendulum_file_matches_dynamics():
    actual = load_as_table(find_shared_file("offline/pendulum_v1.1.0.h5"))
    assert (actual["timeouts"].sum(), len(actual["rewards"])) == (500, 500 * 198)
    _, sine, speed = actual["observations"].T
    expected = np.clip(speed + 0.05 * (15 * sine + 3 * 2 * actual["actions"][:, 0]), -8, 8)
    np.testing.assert_allclose(actual["next_observations"][:, 2], expected, atol=2e-3)


def test_minari_dataset_loads_by_directory_and_by_id(tmp_path, monkeypatch):
    root = shutil.copytree(find_shared_file("offline/minari"), tmp_path / "root")
    actual = load_as_table(root / "D4RL/door/human-v2")
    assert (actual["timeouts"].sum(), actual["actions"].shape) == (25, (6729, 28))

    minari = pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(root))
    np.testing.assert_equal(load_as_table("D4RL/door/human-v2"), actual)
    with warnings.catch_warnings(action="ignore"):
        expected = np.vstack(
            [e.observations[1:] for e in minari.load_dataset("D4RL/door/human-v2")]
        )
    np.testing.assert_array_equal(actual["next_observations"], np.float32(expected))
    with pytest.raises(exjax.InputError, match="minari download D4RL/door/expert-v2"):
        exjax.load_dataset("D4RL/door/expert-v2")


def test_peak_memory_is_below_twice_file_size(tmp_path):
    table = make_counting_table([1000] * 2000, [False] * 2000) | {"next_observations": None}
    file = write_hdf5(tmp_path / "f.h5", table)
    tracemalloc.start()
    exjax.load_dataset(file)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * file.stat().st_size


def test_returns_and_steps_to_reward_stop_at_episode_end():
    table = make_counting_table((3, 4), (True, False)) | {
        "rewards": np.float32([0, 1, 0, 0, 0, 2, 0])
    }
    buffer = loading.load_table(table, "table", None)
    np.testing.assert_allclose(
        trajectory_sampling.compute_returns_to_go(buffer, 0.5, -8), [-1.5, -3, -8, 0.5, 1, 2, 0]
    )
    np.testing.assert_array_equal(
        trajectory_sampling.count_steps_to_reward(buffer), [2, 1, np.inf, 3, 2, 1, np.inf]
    )


def test_held_out_windows_share_no_step_with_training_windows_of_any_span():
    buffer = loading.load_table(make_counting_table([90, 3, 207] * 10, [False] * 30), "table", None)
    episode, steps = np.asarray(buffer.steps.episode[0]), []
    for span, splits in zip((20, 7), trajectory_sampling.split_windows(buffer, 20, 7), strict=True):
        starts = [np.asarray(rows.draw(jax.random.key(0), 5000).step) for rows in splits]
        assert all((episode[start] == episode[start + span - 1]).all() for start in starts)
        steps.append([set((start[:, None] + np.arange(span)).flat) for start in starts])
    training, held_out = (set.union(*sets) for sets in zip(*steps, strict=True))
    assert not training & held_out
    assert 0.03 < len(held_out) / buffer.rows <= 0.05
