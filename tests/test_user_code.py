"""Opening a run executes only code that the user has run before, or has allowed."""

import json
import shutil

import pytest
from helpers import STUB_FILE, create_stub_config, make_finetuning_config

import exjax
from exjax.cli import main
from exjax.runs.config import user_code
from exjax.runs.config.loading import with_overrides
from exjax.runs.loaded_run import load_visit_counts
from exjax.runs.storage.run_directory import RunDirectory

FOREIGN_NAMES = [
    ("method", "{root}/foreign.py:Class"),
    ("reward.name", "{root}/foreign.py:Class"),
    ("agent.name", "foreign_package.module:Class"),
    ("env", "foreign:Class"),
    ("env", "pixels:{root}/foreign.py:Class"),
    ("env", "gymnasium:foreign_package.module:Id-v0"),
]


@pytest.fixture(autouse=True)
def empty_allowlist(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setattr(user_code, "_allowed_in_process", set())


@pytest.fixture(params=FOREIGN_NAMES, ids=str)
def foreign_run(request, finished_run, tmp_path, monkeypatch):
    """A run whose config names code that creates the file `executed`, which no test may find."""
    (tmp_path / "foreign_package").mkdir()
    for name in ("foreign.py", "foreign_package/__init__.py", "foreign_package/module.py"):
        (tmp_path / name).write_text(f"open({str(tmp_path / 'executed')!r}, 'w').close()\n")
    monkeypatch.syspath_prepend(tmp_path)
    directory = RunDirectory(shutil.copytree(finished_run, tmp_path / "run"))
    key, name = request.param
    config = json.loads((directory.path / "config.json").read_text())
    *section, leaf = key.split(".")
    (config[section[0]] if section else config)[leaf] = name.format(root=tmp_path)
    (directory.path / "config.json").write_text(json.dumps(config))
    yield directory.path
    assert not (tmp_path / "executed").exists()


def test_no_command_executes_foreign_code(foreign_run, tmp_path):
    offline = {"dataset": str(foreign_run), "env": None}
    for open_run in (
        exjax.load,
        exjax.evaluate,
        exjax.load_dataset,
        lambda run: exjax.export(run, tmp_path / "out.h5"),
        lambda run: exjax.rollout(run, tmp_path / "out.h5"),
        lambda run: exjax.run(make_finetuning_config("finetune", run), tmp_path / "new"),
        lambda run: exjax.run(
            with_overrides(exjax.load_config("offline"), offline), tmp_path / "new"
        ),
    ):
        with pytest.raises(exjax.InputError, match=r"would execute \S*foreign.*exjax allow"):
            open_run(foreign_run)


def test_stored_config_executes_no_foreign_code(foreign_run, tmp_path, capsys):
    assert main(["run", str(foreign_run / "config.json"), "--workdir", str(tmp_path / "new")]) == 2
    assert f"exjax allow {foreign_run}" in capsys.readouterr().err


def test_json_config_without_format_version_needs_no_allowlist_entry(tmp_path):
    config = create_stub_config()
    (path := tmp_path / "config.json").write_text(json.dumps(config))
    assert exjax.load_config(path).method == config["method"]
    path.write_text(json.dumps(config | {"format_version": 2}))
    with pytest.raises(exjax.InputError, match="would execute"):
        exjax.load_config(path)


def test_resuming_executes_no_code_of_the_stored_config(foreign_run, finished_run):
    with pytest.raises(exjax.InputError, match=r"different experiment.*foreign"):
        exjax.run(RunDirectory(finished_run).read_config(), foreign_run)


def test_load_visit_counts_executes_no_code_even_if_allowed(foreign_run):
    exjax.allow_code(foreign_run)
    directory = RunDirectory(foreign_run)
    if "foreign" in directory.read_config()["env"]:
        with pytest.raises(exjax.InputError, match="would execute"):
            load_visit_counts(directory, 0)
    else:
        assert load_visit_counts(directory, 0)[1].sum() >= 400


def test_run_adds_code_to_allowlist_and_edit_revokes_it(tmp_path, capsys):
    path, workdir = shutil.copy(STUB_FILE, tmp_path / "own.py"), tmp_path / "run"
    exjax.run(create_stub_config(method=f"{path}:StubAgent"), workdir, False)
    user_code._allowed_in_process.clear()
    assert exjax.load(workdir).step == 4

    path.write_text(path.read_text() + "# A comment.\n")
    with pytest.raises(exjax.InputError, match=rf"own\.py.*exjax allow {workdir}"):
        exjax.load(workdir)
    assert main(["allow", str(workdir)]) == 0
    assert str(path) in capsys.readouterr().out
    user_code._allowed_in_process.clear()
    assert exjax.load(workdir).step == 4


def test_change_to_parent_package_revokes_module(tmp_path, monkeypatch):
    (tmp_path / "own_package" / "namespace").mkdir(parents=True)
    paths = [tmp_path / "own_package" / name for name in ("__init__.py", "namespace/module.py")]
    for path in paths:
        path.touch()
    monkeypatch.syspath_prepend(tmp_path)
    config = {"env": "own_package.namespace.module:Class"}
    for path in paths:
        user_code.add_to_allowlist(config)
        user_code.check_code_allowed(config, "run")
        path.write_text("changed = True\n")
        with pytest.raises(exjax.InputError, match="would execute"):
            user_code.check_code_allowed(config, "run")
