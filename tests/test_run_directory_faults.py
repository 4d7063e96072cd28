"""Corrupt files, changed inputs and unusual file systems."""

import errno
import fcntl
import shutil

import filelock
import h5py
import jax
import numpy as np
import pytest
from helpers import (
    ROOT,
    STUB_FILE,
    assert_refused,
    create_stub_config,
    make_finetuning_config,
)

import exjax
from exjax.cli import main
from exjax.runs.config.experiment import build_experiment, load_experiment
from exjax.runs.config.loading import with_overrides
from exjax.runs.loaded_run import LoadedRun
from exjax.runs.replica_group import ReplicaGroup
from exjax.runs.run import Run
from exjax.runs.storage import array_store, locks
from exjax.runs.storage.checkpoints import CheckpointStore
from exjax.runs.storage.metric_writers import TensorBoardWriter
from exjax.runs.storage.metrics_logger import MetricsLogger
from exjax.runs.storage.run_directory import RunDirectory

WEIGHTS = {"weights": np.random.default_rng(0).random((8, 64), np.float32)}


@pytest.fixture
def workdir(tmp_path):
    exjax.run(create_stub_config(steps=8), tmp_path / "run", False)
    return tmp_path / "run"


def run_until_logged(config, workdir, last_step, monkeypatch):
    """Leaves an unfinished run, which has logged the rows up to `last_step`."""
    write = MetricsLogger.write_row

    def write_or_fail(logger, seed, step, metrics):
        if step > last_step:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(logger, seed, step, metrics)

    with monkeypatch.context() as patch:
        patch.setattr(MetricsLogger, "write_row", write_or_fail)
        with pytest.raises(OSError, match="No space"):
            exjax.run(config, workdir, False)


def open_run(config, workdir):
    """Validates the command and records its inputs, and trains nothing."""
    with Run(build_experiment(config), workdir).open_directory({}):
        pass


@pytest.mark.parametrize("name", ["run[1]", "lr=[0.1,0.2]/run", "a %20#?*é"])
def test_checkpoint_path_may_contain_special_characters(tmp_path, name):
    for steps in (4, 8):
        exjax.run(create_stub_config(steps=steps), tmp_path / name, False)
        assert exjax.load(tmp_path / name).buffer.step_count.sum() == steps


def test_corrupt_new_checkpoint_does_not_replace_previous(workdir, monkeypatch):
    write_arrays = array_store.write_arrays
    monkeypatch.setattr(
        array_store,
        "write_arrays",
        lambda path, arrays: write_arrays(path, jax.tree.map(np.zeros_like, arrays)),
    )
    with pytest.raises(exjax.RunError, match="checksum"):
        exjax.run(create_stub_config(steps=12), workdir, False)
    assert [path.name for path in (workdir / "checkpoints" / "seed_0").iterdir()] == ["8"]


@pytest.mark.parametrize("overrides", [{}, {"label": "new"}, {"steps": 12}, {"seeds": (0, 1)}])
@pytest.mark.parametrize("name", ["checkpoints", "metrics.csv"])
def test_resume_rejects_run_with_deleted_file(workdir, name, overrides):
    (workdir / name).rename(workdir.parent / name)
    for lock_file in workdir.glob(".*lock"):
        lock_file.unlink()
    assert_refused(create_stub_config(**{"steps": 8} | overrides), workdir, "restore")


@pytest.mark.parametrize("pattern", ["metrics.csv", "checkpoints/seed_0/8/d/*", "manifest.json"])
def test_resume_rejects_run_with_truncated_file(workdir, pattern):
    for path in workdir.glob(pattern):
        path.write_bytes(path.read_bytes()[:-9])
    (workdir / ".lock").unlink()
    assert_refused(create_stub_config(steps=12), workdir, "lacks the row|cannot read|valid JSON")


def test_resume_requires_row_of_earlier_final_step(tmp_path):
    for steps in (6, 8):
        exjax.run(create_stub_config(steps=steps), tmp_path, False)
    header, first_row, _, last_row = (tmp_path / "metrics.csv").read_text().splitlines(True)
    (tmp_path / "metrics.csv").write_text(header + first_row + last_row)
    assert_refused(create_stub_config(steps=12), tmp_path, "row of seed 0 at step 6")


def test_metrics_csv_accepts_bom_and_rejects_semicolons(workdir):
    rows, text = RunDirectory(workdir).read_rows(), (workdir / "metrics.csv").read_text()
    (workdir / "metrics.csv").write_text(text, encoding="utf-8-sig")
    assert RunDirectory(workdir).read_rows() == rows
    (workdir / "metrics.csv").write_text(text.replace(",", ";"))
    assert_refused(create_stub_config(steps=12), workdir, r"metrics\.csv: not comma-separated")


def test_checkpoint_cleanup_keeps_foreign_directories(workdir):
    seed_directory = workdir / "checkpoints" / "seed_0"
    backup = shutil.copytree(seed_directory / "8", seed_directory / "8_backup")
    for name in ("2", "20270101"):
        (seed_directory / name).mkdir()
    exjax.run(create_stub_config(steps=12), workdir, False)
    names = {path.name for path in seed_directory.iterdir()}
    assert names == {"2", "12", "20270101", backup.name}


@pytest.mark.parametrize("shape", [(8, 65), (9, 64), (8, 63), (512,)])
def test_load_rejects_shape_mismatch(tmp_path, shape):
    CheckpointStore(tmp_path).save(1, WEIGHTS)
    with pytest.raises(exjax.InputError, match=r"weights has shape \(8, 64\)"):
        CheckpointStore(tmp_path).load(1, {"weights": jax.ShapeDtypeStruct(shape, np.float32)})


def test_strict_load_rejects_unexpected_array(tmp_path):
    CheckpointStore(tmp_path).save(1, {"agent": WEIGHTS | {"last_layer": np.ones(2)}})
    with pytest.raises(exjax.InputError, match=r"has an array agent\.last_layer"):
        CheckpointStore(tmp_path).load(1, WEIGHTS, "agent", strict=True)


def test_load_detects_flipped_bit(tmp_path):
    weights = {"weights": np.random.default_rng(0).integers(256, size=4096, dtype=np.uint8)}
    CheckpointStore(tmp_path).save(1, weights)
    path = max(tmp_path.glob("1/d/*"), key=lambda path: path.stat().st_size)
    content = bytearray(path.read_bytes())
    content[content.index(weights["weights"][100:132].tobytes())] ^= 1
    path.write_bytes(content)
    with pytest.raises(exjax.InputError, match="weights is corrupt"):
        CheckpointStore(tmp_path).load(1, weights)


def test_load_retries_when_training_replaces_checkpoint(tmp_path, monkeypatch):
    run_until_logged(create_stub_config(steps=12, save_seconds=0), tmp_path, 4, monkeypatch)
    checkpoints, read_arrays = RunDirectory(tmp_path).get_checkpoints(0), array_store.read_arrays
    step = checkpoints.get_latest_step()

    def replace_then_read(directory, names):
        if directory.name == str(step):
            directory.rename(directory.with_name(str(step + 1)))
        return read_arrays(directory, names)

    monkeypatch.setattr(array_store, "read_arrays", replace_then_read)
    loaded_run = exjax.load(tmp_path)
    assert loaded_run.step == step + 1
    shutil.rmtree(checkpoints.path)
    assert loaded_run.buffer.step_count.sum() == step


def test_unfinished_run_as_dataset_prints_warning(workdir, tmp_path, monkeypatch, capsys):
    exjax.load_dataset(workdir)
    assert not capsys.readouterr().err
    run_until_logged(create_stub_config(steps=12), workdir, 8, monkeypatch)
    exjax.load_dataset(workdir)
    assert "unfinished run: seed 0 is at step 8 of 12" in capsys.readouterr().err


def test_new_config_replaces_run_without_checkpoints(tmp_path, monkeypatch):
    config = create_stub_config(steps=8, capacity=50, save_seconds=1000)
    run_until_logged(config, tmp_path, 4, monkeypatch)
    assert exjax.run(create_stub_config(seeds=1), tmp_path, False)["seeds"] == [1]
    assert [(row["seed"], row["step"]) for row in RunDirectory(tmp_path).read_rows()] == [(1, 4)]


def test_code_file_is_identified_by_content(tmp_path):
    def create_config(path, steps):
        return create_stub_config(method=f"{path}:StubAgent", steps=steps)

    first_path, workdir = shutil.copy(STUB_FILE, tmp_path / "first.py"), tmp_path / "run"
    exjax.run(create_config(first_path, 4), workdir, False)
    second_path = first_path.rename(tmp_path / "second.py")
    exjax.run(create_config(second_path, 8), workdir, False)
    assert exjax.load(workdir).step == 8

    second_path.write_text(STUB_FILE.read_text().replace("WIDTH = 3", "WIDTH = 5"))
    assert_refused(create_config(second_path, 12), workdir, r"second\.py has changed")
    with pytest.raises(exjax.InputError, match=r"has shape \(3,\).*expects \(5,\)"):
        exjax.load(workdir)


def test_maze_file_is_identified_by_content(tmp_path):
    (first_path := tmp_path / "first.txt").write_text("SG")
    exjax.run(create_stub_config(env=f"maze:{first_path}"), tmp_path / "a", False)
    second_path = first_path.rename(tmp_path / "second.txt")
    exjax.run(create_stub_config(env=f"maze:{second_path}", steps=8), tmp_path / "a", False)

    second_path.write_text("S.G")
    stored_config = exjax.load_config(tmp_path / "a" / "config.json")
    assert_refused(stored_config, tmp_path / "b", "has changed since this config stored its text")
    assert build_experiment(with_overrides(stored_config, {"env_source": None})).env.source == "S.G"


def test_dataset_is_identified_by_content(tmp_path):
    def create_config(path, seeds):
        settings = {"dataset": str(path), "env": None, "steps": 2, "seeds": seeds}
        return with_overrides(exjax.load_config("offline"), settings | {"agent.name": "bc"})

    def write_dataset(path, action):
        with h5py.File(path, "w") as file:
            file["observations"], file["actions"] = (
                np.arange(20.0)[:, None],
                np.full((20, 1), action),
            )
            file["rewards"], file["terminals"] = np.zeros(20), np.arange(20) % 10 == 9
        return path

    workdir, first_path = tmp_path / "run", write_dataset(tmp_path / "first.h5", 0.5)
    exjax.run(create_config(first_path, 0), workdir, False)
    second_path = shutil.copy(first_path, tmp_path / "second.h5")
    write_dataset(first_path, 0.25)
    assert_refused(create_config(first_path, (0, 1)), workdir, r"first\.h5 has changed")
    assert exjax.run(create_config(second_path, (0, 1)), workdir, False)["seeds"] == [0, 1]
    assert_refused(create_config(first_path, (0, 1)), workdir, r"first\.h5 has changed")


def test_pretrained_run_is_identified_by_content(pretrained, tmp_path):
    source, workdir = shutil.copytree(pretrained, tmp_path / "source"), tmp_path / "run"
    exjax.run(make_finetuning_config("finetune", source, steps=100), workdir, False)
    shutil.rmtree(source / "checkpoints" / "seed_0")
    shutil.copytree(source / "checkpoints" / "seed_1", source / "checkpoints" / "seed_0")
    assert_refused(
        make_finetuning_config("finetune", source, steps=100, seeds=(0, 1)), workdir, "has changed"
    )
    open_run(make_finetuning_config("finetune", pretrained, steps=100, seeds=(0, 1)), workdir)
    assert RunDirectory(workdir).read_config()["pretrained"] == str(pretrained)


def test_wandb_id_is_stored_and_differs_for_new_run(tmp_path, monkeypatch):
    wandb, run_ids = pytest.importorskip("wandb"), []

    class FakeRun:
        def __init__(self, **options):
            run_ids.append(options["id"])

        log = finish = lambda *arguments, **options: None

    monkeypatch.setattr(wandb, "init", FakeRun)
    (first_path := tmp_path / "first").mkdir()
    exjax.run(create_stub_config(wandb_project="p"), first_path, False)
    second_path = shutil.copytree(first_path, tmp_path / "second")
    exjax.run(create_stub_config(wandb_project="p", steps=8), second_path, False)
    for path in first_path.iterdir():  # The directory keeps its inode.
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    exjax.run(create_stub_config(wandb_project="p"), first_path, False)
    assert run_ids[0] == run_ids[1] != run_ids[2]


def test_flush_writes_the_last_tensorboard_scalar(tmp_path):
    writer = TensorBoardWriter(tmp_path, saved_step=0)
    for step in range(20):
        writer.add_scalar(f"metric_{step}", 1.0, step)
        writer.flush()
        assert f"metric_{step}".encode() in next(tmp_path.iterdir()).read_bytes()
    writer.close()


def test_lease_of_dead_node_expires_without_flock(tmp_path, monkeypatch):
    def simulate_unsupported_flock(*arguments):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", simulate_unsupported_flock)
    monkeypatch.setattr(locks, "LEASE_SECONDS", 0.6)
    with locks.acquire_file_lock(tmp_path / ".lock", blocking=False):
        lines = (lease_path := tmp_path / ".lock.lease").read_text().splitlines(True)
        with (
            pytest.raises(filelock.Timeout),
            locks.acquire_file_lock(tmp_path / ".lock", blocking=False),
        ):
            pass
    lease_path.write_text("".join("host=node2\n" if "host=" in line else line for line in lines))
    assert exjax.run(create_stub_config(), tmp_path, False)["seeds"] == [0]


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: 9 TiB\nDetails"), "out of memory"),
        (MemoryError(), "out of memory"),
        (OSError(errno.ENOSPC, "No space left on device"), "No space left"),
    ],
)
def test_resource_exhaustion_prints_one_error_line(tmp_path, monkeypatch, capsys, error, message):
    def raise_error(*arguments):
        raise error

    monkeypatch.setattr(ReplicaGroup, "train_chunk", raise_error)
    (config_path := tmp_path / "stub.py").write_text(f"get_config = lambda: {create_stub_config()}")
    assert main(["run", str(config_path), "--workdir", str(tmp_path), "--quiet"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_loaded_policy_uses_precision_of_run(monkeypatch):
    directory, observed = RunDirectory(ROOT / "tests" / "stored" / "format_1_tldr"), []
    loaded_run = LoadedRun(directory, load_experiment(directory, {"precision": "high"}), 0)

    def record_precision(*arguments):
        observed.append(jax.config.jax_default_matmul_precision)
        return None, None

    monkeypatch.setattr("exjax.utils.backend.is_cpu_backend", lambda: False)
    for name in (
        "_compute_actions",
        "_compute_goal_actions",
        "_step_goal_policy",
        "_compute_distance",
    ):
        monkeypatch.setattr(f"exjax.runs.loaded_run.{name}", record_precision)
    obs = np.zeros(loaded_run.env.spec.obs_size)
    (
        loaded_run.act(obs),
        loaded_run.act(obs, goal=obs),
        loaded_run.pursue(obs)(obs),
        loaded_run.distance(obs, obs),
    )
    assert observed == ["high"] * 4
