"""`export`, `rollout` and `eval` replace no file of a run, and leave nothing after a failure."""

import contextlib
import errno
import resource
import shutil

import jax
import numpy as np
import pytest

import exjax
from exjax.cli import main
from exjax.data import d4rl_writer


def read_tree(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


@contextlib.contextmanager
def set_file_size_limit(byte_count):
    """Python ignores SIGXFSZ, so a write past the limit fails as it does on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_output_path_cannot_be_a_run_file(finished_run, tmp_path):
    other_run = shutil.copytree(finished_run, tmp_path / "other")
    (tmp_path / "link").symlink_to(other_run)
    before = read_tree(other_run)
    paths = [path for path in before if path.is_file()]
    paths += [tmp_path / "link" / "config.json", other_run / "checkpoints" / "seed_0" / "800"]
    for path in paths:
        with pytest.raises(exjax.InputError, match="belongs to the run"):
            exjax.export(finished_run, path, overwrite=True)
        with pytest.raises(exjax.InputError, match="belongs to the run"):
            exjax.rollout(finished_run, path, overwrite=True)
    assert read_tree(other_run) == before


def test_dataset_in_run_directory_can_be_overwritten(finished_run, tmp_path):
    run = shutil.copytree(finished_run, tmp_path / "run")
    (run / "steps.h5").write_text("old")
    assert exjax.export(run, run / "steps.h5", overwrite=True) == 400


def test_out_and_video_must_differ(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(exjax.InputError, match="--out and --video"):
        exjax.rollout("random", "x.gif", "maze:square_a", video=tmp_path / "x.gif")
    assert read_tree(tmp_path) == {}


@pytest.mark.parametrize("byte_count", [0, 100, 3000, 10_000, 50_000, 400_000])
def test_failed_write_reports_path_and_removes_partial_output(tmp_path, byte_count):
    path = tmp_path / "new" / "steps.h5"
    table = {"observations": np.ones((1000, 3)), "rewards": np.ones(1000)}
    with pytest.raises(OSError, match=r"new/steps\.h5") as failure, set_file_size_limit(byte_count):
        d4rl_writer.write_tables(path, [table] * 30)
    assert failure.value.errno == errno.EFBIG
    assert read_tree(tmp_path) == {}


def test_failed_rollout_keeps_existing_file_and_writes_no_video(tmp_path, monkeypatch, capsys):
    def write_with_limit(path, tables, write=d4rl_writer.write_tables):
        tables = list(tables)
        with set_file_size_limit(3000):
            return write(path, tables)

    monkeypatch.setattr(d4rl_writer, "write_tables", write_with_limit)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "steps.h5").write_text("old")
    arguments = ["--env=maze:square_a", "--config.episode_length=2", "--video=x.gif", "--overwrite"]
    assert main(["rollout", "random", "--out=steps.h5", *arguments]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.endswith("File too large: 'steps.h5'")
    assert read_tree(tmp_path) == {tmp_path / "steps.h5": b"old"}


def test_export_rejects_empty_buffer(finished_run, tmp_path, monkeypatch):
    loaded_run = exjax.load(finished_run)
    loaded_run.buffer = jax.tree.map(np.zeros_like, loaded_run.buffer)
    monkeypatch.setattr("exjax.commands.export.load", lambda *arguments, **options: loaded_run)
    with pytest.raises(exjax.InputError, match="replay buffer of seed 0 is empty"):
        exjax.export(finished_run, tmp_path / "steps.h5")
    assert read_tree(tmp_path) == {}


def test_write_tables_rejects_empty_table(tmp_path):
    with pytest.raises(exjax.InputError, match="no steps to write"):
        d4rl_writer.write_tables(tmp_path / "steps.h5", [{"rewards": np.zeros(0)}])
    assert read_tree(tmp_path) == {}
